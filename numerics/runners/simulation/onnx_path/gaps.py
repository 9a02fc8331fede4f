"""The ops of a program that TensorRT refuses, by the ONNX that they are exported as."""

import math
import re
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from numerics._support.formats.floats import name_of
from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics.model.program.nodes import info, op_of, parts_of
from numerics.model.program.program import Program
from numerics.policy.ops import families, family, op_class
from numerics.runners.backends.base import BackendError
from numerics.runners.simulation.onnx_path.operators import LARGEST_K, LARGEST_RANK, LARGEST_WINDOW

_REDUCING, _LONG_TOPK = "ScatterND with a reduction", f"TopK with K above {LARGEST_K}"
_LARGE_WINDOW = f"windows of more than {LARGEST_WINDOW} elements"
_LARGEST_FOLDED = 8192
"""The elements of an operand, in onnxscript's optimiser."""
_ALWAYS = {
    name: lacked
    for lacked, names in {
        _REDUCING: "index_add embedding_dense_backward _unsafe_masked_index_put_accumulate",
        "SoftmaxCrossEntropyLoss": "cross_entropy_loss",
        "NegativeLogLikelihoodLoss": "nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward",
        "Col2Im": "col2im",
        "BitShift": "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__",
        "Resize with antialias": "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        "Unique": "_unique _unique2 unique_dim",
        "Compress": "unique_consecutive",
        "Det": "det linalg_det _linalg_det logdet",
        "Multinomial": "multinomial",
    }.items()
    for name in names.split()
}
NOT_EXPORTED = families("""
    as_strided_scatter combinations copysign cummax cummin cumprod digamma empty_permuted erfinv fmax fmin
    fractional_max_pool2d fractional_max_pool3d frexp hypot i0 igamma igammac kthvalue lgamma linalg_vander
    masked_select median mode mvlgamma nanmedian nextafter nonzero_static polygamma searchsorted
""")
"""What torch 2.13 and onnxscript 0.7 cannot translate, of the ops that the simulation would compute."""
_NOT_EXPORTED_SPECIAL = re.compile(
    r"special_(airy_ai|.*bessel_..|.*_polynomial_\w+|i0e?|i1e?|ndtri|zeta|erfinv|psi|\w*gamma\w*)"
)
_ON_INTEGERS = {
    **{
        name: f"Bitwise{op.title()}" for op in ("and", "or", "xor") for name in (f"bitwise_{op}", f"__{op}__")
    },
    "bitwise_not": "BitwiseNot",
}
_NO_SUCH_DTYPE = (torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.float8_e5m2)
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "pow", "eq", "ne", "lt", "le", "gt", "ge")
_UNCHANGED = ("alias", "clone", "contiguous", "detach", "detach_", "lift_fresh")
"""Ops that leave no node in an export."""


Shapes = frozenset[tuple[str, tuple[int, ...]]]
"""The values of a file by name, with their shapes in a run."""


def refuse_lacked_ops(program: Program, shapes: Shapes = frozenset()) -> None:
    if node := program.derived(_not_exported):
        raise _export_refusal(node)
    if lacked := program.derived(lacked_ops, shapes):
        raise _refusal(lacked)


def refuse_lacked_call(node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """For the limits that depend on sizes, which a program does not hold."""
    is_own = (at := info(node).onnx) is None or at.op_type in ("ArgMax", "ArgMin", "Softmax", "LogSoftmax")
    if at is None and any(tensor.ndim > LARGEST_RANK for tensor in tensors_in(args)):
        raise _refusal({f"tensors of more than {LARGEST_RANK} dimensions": _user(node)})
    if at is None and _reads_int8_weights(node):
        raise _refusal({"int8 constants that are not dequantised": _user(node)})
    if at is None and _pools_unevenly(family(str(op)), args):
        raise _export_refusal(node, " at these sizes")
    if is_own and (limit := BY_SIZE.get(family(str(op)))):
        lacked, applies = limit
        if applies(named_arguments(op, args, kwargs)):
            raise _refusal({lacked: _user(node)})


def _not_exported(program: Program) -> fx.Node | None:
    """The exporter translates an op before it folds one, so a constant is no exception."""
    for node in () if program.file else program.ops():
        if (name := family(op_of(node))) in NOT_EXPORTED or _NOT_EXPORTED_SPECIAL.fullmatch(name):
            return node
    bodies = (body for body in program.weights.values() if isinstance(body, Program))
    return next(filter(None, map(_not_exported, bodies)), None)


def _pools_unevenly(name: str, args: Args) -> bool:
    """An adaptive pool that becomes neither a plain pool nor a mean."""
    if name == "adaptive_avg_pool3d":
        return max(args[1]) > 1
    if not re.fullmatch(r"adaptive_max_pool\dd", name):
        return False
    return any(size % left for size, left in zip(args[0].shape[::-1], args[1][::-1], strict=False) if left)


def _export_refusal(node: fx.Node, when: str = "") -> BackendError:
    return BackendError(
        f"torch's ONNX exporter cannot translate {_user(node)}{when}. Rewrite that part, or keep it out of "
        "the engine. If you export it in another way, give that file as the target"
    )


def _reads_int8_weights(node: fx.Node) -> bool:
    """Only a DequantizeLinear may. A cast and a product by the scale are not exported as one."""
    op = op_of(node)
    is_widened = op_class(op) in ("cast", "pointwise") and info(node).dtypes != (torch.int8,)
    is_read = is_widened or family(op) in ("embedding", "index", "index_select")
    return is_read and op.startswith("aten.") and _is_int8_weight(node.args[0])


def _is_int8_weight(node: Any) -> bool:
    if not isinstance(node, fx.Node) or info(node).dtypes != (torch.int8,):
        return False
    is_same = node.op == "call_function" and family(op_of(node)) in (*_UNCHANGED, "t", "transpose", "permute")
    return _is_int8_weight(node.args[0]) if is_same else node.op == "get_attr"


def _refusal(lacked: Mapping[str, str]) -> BackendError:
    listed = ", and ".join(f"{name}, for {user}" for name, user in lacked.items())
    return BackendError(
        f"TensorRT's ONNX parser lacks {listed}. Rewrite that part, or keep it out of the engine"
    )


def lacked_ops(program: Program, shapes: Shapes = frozenset()) -> dict[str, str]:
    """Each thing that the program needs and TensorRT lacks, with the first node that needs it."""
    found: dict[str, str] = {}
    if program.file:
        from numerics.runners.simulation.onnx_path.file_gaps import lacked_in_file

        for lacked, user in lacked_in_file(program, dict(shapes)):
            found.setdefault(lacked, user)
        return found
    for node in _left_after_folding(program):
        if isinstance(node.target, OpOverload) and (own := _lacked(node, node.target) or _lacked_dtype(node)):
            found.setdefault(own, _user(node))
    return found


def _user(node: fx.Node) -> str:
    at = info(node)
    place = f"{at.file}:{at.line}" if at.file else at.module or "the model"
    return f"node {at.onnx.name}" if at.onnx else f"{op_of(node)} in {place}"


def is_folded(node: fx.Node, args: Args, constants: Container[fx.Node]) -> bool:
    """Whether the exporter makes a constant of this call, so that the parser never sees it."""
    read = 1 if family(op_of(node)) == "to" else None  # `type_as` takes only a dtype from its second.
    is_fixed = all(source.op == "get_attr" or source in constants for source in node.all_input_nodes[:read])
    is_small = all(tensor.numel() <= _LARGEST_FOLDED for tensor in tensors_in(args[:read]))
    return is_fixed and is_small and info(node).onnx is None


def _left_after_folding(program: Program) -> Iterator[fx.Node]:
    """The exporter makes a constant of whatever does not depend on an input."""
    varying = set(program.placeholders)
    for node in program.nodes[:-1]:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
            yield node
    for body in program.weights.values():
        if isinstance(body, Program):
            yield from _left_after_folding(body)


def _lacked(node: fx.Node, op: OpOverload) -> str | None:
    name, given = family(op_of(node)), named_arguments(op, node.args, node.kwargs)
    gives_more = any(part.args[1] != 0 for part in parts_of(node))
    if name in _ON_INTEGERS:
        return _ON_INTEGERS[name] if info(node).dtypes[0] != torch.bool else None
    if name == "index_put":
        return _REDUCING if given["accumulate"] else None
    if "quantize_per_" in name and (zero := given.get("zero_point")):
        is_weight = isinstance(zero, fx.Node) and zero.op == "get_attr"
        return None if is_weight else "QuantizeLinear with a zero point that is not a constant 0"
    if name == "einsum" and any(map(str.isupper, given["equation"])):
        return "Einsum with capital letters"
    if name == "layer_norm":
        return "LayerNormalization with its statistics as outputs" if gives_more else None
    if op_class(op_of(node)) == "spectral":
        return "DFT" if name != "stft" else None
    if name.startswith(("max_pool", "adaptive_max_pool")) and "backward" not in name:
        if gives_more:
            return "MaxPool with indices"
        return "MaxPool with a dilation" if max(_listed(given.get("dilation")) or [1]) > 1 else None
    is_sequence = name == "embedding_bag" or (name.startswith("atleast_") and info(node).several)
    return "sequences" if is_sequence else _ALWAYS.get(name)


def _lacked_dtype(node: fx.Node) -> str | None:
    """A network may take and give uint8, and only cast it or test it for equality."""
    name, kind, made = family(op_of(node)), op_class(op_of(node)), info(node).dtypes
    read = [dtype for source in node.all_input_nodes for dtype in info(source).dtypes]
    if strange := next((dtype for dtype in (*read, *made) if dtype in _NO_SUCH_DTYPE), None):
        return name_of(strange)
    if name in _UNCHANGED or (kind == "cast" and read[:1] == [made[0]]):
        return None
    if kind == "cast" and torch.float8_e4m3fn in made:
        return "Cast to float8_e4m3fn"
    if torch.uint8 in made and not (kind == "cast" and all(map(_is_output, node.users))):
        return "uint8 inside a network"
    if (name, read[:1]) == ("relu", [torch.int32]):
        return "Relu on int32"
    if name in ("amax", "amin", "max", "min") and read == [torch.bool] and "other" not in op_of(node):
        return "ReduceMax and ReduceMin on bool"
    has_scalar = any(isinstance(value, int) for value in node.args[1:2]) and name in _ARITHMETIC
    orders = name in ("lt", "le", "gt", "ge", "argmax", "argmin")
    if read[:1] == [torch.uint8] and (orders or (has_scalar and made[0] == torch.bool)):
        return "comparisons of uint8"
    if read[:1] == [torch.int8] and has_scalar and made[0] in (torch.int8, torch.bool):
        return "int8 constants that are not dequantised"
    if (
        kind in ("matmul", "convolution")
        and made[0]
        and not (made[0].is_floating_point or made[0].is_complex)
    ):
        return f"products of {name_of(made[0])}"
    return None


def _is_output(node: fx.Node) -> bool:
    return node.op == "output" or (family(op_of(node)) in _UNCHANGED and all(map(_is_output, node.users)))


def _listed(sizes: int | list[int] | None) -> list[int]:
    return [sizes] if isinstance(sizes, int) else sizes or []


def _is_long(given: Mapping[str, Any]) -> bool:
    return given["self"].ndim > 0 and given["self"].shape[given.get("dim", 0)] > LARGEST_K


def _outgrows(given: Mapping[str, Any]) -> bool:
    """A reduction goes to a plugin, which has no such limit. A mean starts with a plain scatter too."""
    is_plain = given.get("reduce") in (None, "mean") or not given.get("include_self", True)
    parts = [given[name] for name in ("index", "src") if name in given]
    return is_plain and any(
        size > limit for part in parts for size, limit in zip(part.shape, given["self"].shape, strict=False)
    )


def _keeps_an_axis(given: Mapping[str, Any]) -> bool:
    """PyTorch then does nothing, and the export still asks for it."""
    dim, shape = given.get("dim"), given["self"].shape
    return isinstance(dim, int) and bool(shape) and shape[dim] != 1


def _has_large_window(axes: int, given: Mapping[str, Any]) -> bool:
    """An adaptive pool is exported as a mean if it leaves one value, else as a pool if its sizes divide."""
    if "kernel_size" in given:
        window = (_listed(given["kernel_size"]) * axes)[:axes]
    else:
        pairs = list(zip(given["self"].shape[-axes:], _listed(given["output_size"]) * axes, strict=False))
        is_pool = max(left for _, left in pairs) > 1 and all(
            left and size % left == 0 for size, left in pairs
        )
        window = [size // left for size, left in pairs if is_pool]
    return math.prod(window) > LARGEST_WINDOW


def _has_large_filter(given: Mapping[str, Any]) -> bool:
    return given["weight"].ndim < 5 and math.prod(given["weight"].shape[2:]) > LARGEST_WINDOW


def _reduces_a_scalar(given: Mapping[str, Any]) -> bool:
    return given["self"].ndim == 0 and "other" not in given and given.get("dim") is None


BY_SIZE: dict[str, tuple[str, Callable[[Mapping[str, Any]], bool]]] = {
    **{
        f"{kind}_pool{axes}d": (_LARGE_WINDOW, partial(_has_large_window, axes))
        for kind in ("avg", "max", "adaptive_avg")
        for axes in (1, 2)
    },
    "convolution": (_LARGE_WINDOW, _has_large_filter),
    **dict.fromkeys(("mean", "max", "min", "prod"), ("reductions of a scalar", _reduces_a_scalar)),
    **dict.fromkeys(("sort", "argsort", "msort"), (_LONG_TOPK, _is_long)),
    "topk": (_LONG_TOPK, lambda given: given["k"] > LARGEST_K),
    **dict.fromkeys(
        ("scatter", "scatter_reduce"), ("ScatterElements with more updates than data", _outgrows)
    ),
    **dict.fromkeys(
        ("softmax", "log_softmax"), ("Softmax of one dimension", lambda given: given["self"].ndim == 1)
    ),
    "squeeze": ("Squeeze of an axis that is not 1", _keeps_an_axis),
    **dict.fromkeys(
        ("argmax", "argmin"),
        ("ArgMax and ArgMin of one dimension", lambda given: given["dim"] is None or given["self"].ndim < 2),
    ),
    "matmul": (
        "MatMul with a vector before a batch",
        lambda given: "other" in given and given["self"].ndim == 1 and given["other"].ndim > 2,
    ),
}
