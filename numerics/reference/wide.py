"""Running one op in float64, with the meaning that it has in its own dtype."""

from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import format_of
from numerics._support.tensors import is_inexact, map_tensors, tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments, with_arguments
from numerics.model.program.state import default_dtype
from numerics.policy.ops import families, family, op_class
from numerics.reference import blocks
from numerics.reference.special import accurate
from numerics.reference.wide_on_gpu import from_gpu
from numerics.reference.wide_weights import widened

aten = torch.ops.aten

_THRESHOLDS = families("eq ne lt le gt ge less less_equal greater greater_equal not_equal threshold")
_RANK_CUTOFFS = ("linalg_pinv", "linalg_matrix_rank", "linalg_lstsq")
_CASTS = (aten.to.dtype, aten.to.dtype_layout, aten.to.device, aten._to_copy.default, aten.type_as.default)
_BIT_LEVEL = (aten.view.dtype, aten.view_copy.dtype, aten.nextafter.default)


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def widen(value: Any) -> Any:
    """`value` with each floating tensor in it as float64."""
    return map_tensors(lambda tensor: widened(tensor, wide_dtype(tensor.dtype)), value)


def depends_on_format(op: OpOverload) -> bool:
    """Whether the op is about the bits of its own dtype, so that it has no wide form."""
    return op in _BIT_LEVEL


def run_wide(op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype | None) -> Any:
    """The op's result with no rounding narrower than float64. `dtype` is the one that it stands in for.

    Data that is only moved keeps its dtype, so that a large table is not widened for a few rows. So does a
    large tensor that is only cast.
    """
    if op in (aten.view.default, aten._unsafe_view.default):
        op = aten.reshape.default  # A float64 kernel may lay its result out differently.
    if depends_on_format(op) or _only_moves(op, args, kwargs):
        return op(*args, **kwargs)
    if _only_casts_large(op, args, kwargs):
        return args[0]
    if cut := blocks.cut_of(op, args, kwargs):
        calls = cut.calls(op, args, kwargs, widen)
        return cut.joined(op(*widen(group), **widen(keywords)) for group, keywords in calls)
    args, kwargs = wide_call(op, args, kwargs, dtype)
    with default_dtype(torch.float64):
        result = from_gpu(op, args, kwargs)
        return accurate(op)(*args, **kwargs) if result is None else result


def wide_call(op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype | None) -> tuple[Args, Kwargs]:
    """The arguments of the float64 form of a call."""

    def lift(value: Any) -> Any:
        return wide_dtype(value) if isinstance(value, torch.dtype) else widen(value)

    args, kwargs = tuple(map(lift, args)), {name: lift(value) for name, value in kwargs.items()}
    if dtype is None or not dtype.is_floating_point:
        return args, kwargs
    return with_arguments(op, args, kwargs, **_pinned(op, args, kwargs, dtype))


def _only_moves(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    if op_class(str(op)) != "movement":
        return False
    values = (*args, *kwargs.values())
    dtypes = {tensor.dtype for tensor in tensors_in(values) if is_inexact(tensor)}
    return len(dtypes) == 1 and not any(isinstance(value, float | complex | torch.dtype) for value in values)


def _only_casts_large(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    if op not in _CASTS or args[0].numel() <= blocks.LARGE or not args[0].is_floating_point():
        return False
    given = named_arguments(op, args, kwargs)
    dtype = given["other"].dtype if "other" in given else given["dtype"] or args[0].dtype
    keeps_layout = given.get("memory_format") is None and given.get("layout") in (None, args[0].layout)
    return dtype.is_floating_point and keeps_layout


def _pinned(op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> dict[str, Any]:
    """Arguments whose meaning follows the dtype, fixed at what they mean in `dtype`."""
    name = family(str(op))
    if name in _RANK_CUTOFFS:
        return _rank_cutoff(op, named_arguments(op, args, kwargs), dtype)
    if name not in ("nan_to_num", "rms_norm", "softmax", "log_softmax") and name not in _THRESHOLDS:
        return {}
    given = named_arguments(op, args, kwargs)
    if name == "nan_to_num":
        limits = {"posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
        return {key: value for key, value in limits.items() if given[key] is None}
    if name == "rms_norm":
        form = format_of(torch.promote_types(dtype, torch.float32))
        return {"eps": 2 * form.roundoff} if form and given["eps"] is None else {}
    if name not in _THRESHOLDS:
        return {"half_to_float": False}
    # `x == 0.1` holds for the x that 0.1 rounds to.
    reference, scalar = given.get("self"), given.get("other", given.get("threshold"))
    if isinstance(scalar, float) and isinstance(reference, Tensor) and reference.is_floating_point():
        rounded = torch.tensor(scalar, dtype=torch.float64).to(dtype).item()
        if rounded != scalar and abs(rounded) != torch.inf and rounded != 0:
            return {"self": torch.where(reference == rounded, scalar, reference)}
    return {}


def _rank_cutoff(op: OpOverload, given: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """By default, singular values within the dtype's rounding of zero count as zero."""
    key = "rcond" if "rcond" in given else "rtol"
    if given.get(key, 0) is not None or (
        given.get("atol") is not None and bool(torch.as_tensor(given["atol"]).any())
    ):
        return {}
    cutoff = torch.finfo(dtype).eps * max(next(iter(given.values())).shape[-2:])
    return {key: torch.tensor(cutoff, dtype=torch.float64) if str(op).endswith("tensor") else cutoff}
