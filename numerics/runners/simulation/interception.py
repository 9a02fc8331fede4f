"""Finding, among the ops that PyTorch dispatches, those that a device may compute in its own way."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import FLOATS, name_of
from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import Args, DispatchMode, Kwargs, OpOverload, decomposed
from numerics.policy.lookup import Policy
from numerics.policy.ops import families, family
from numerics.policy.rules import Site
from numerics.runners.simulation.conditions import has_traits

SAME_EVERYWHERE = ("movement", "integer", "comparison", "cast", "random")
_KEEP_INTEGERS = frozenset(
    ("abs", "add", "addcmul", "floor_divide", "fmod", "mul", "neg", "pow", "remainder", "rsub", "sgn", "sub")
)
_SPACED = ("linspace", "logspace")
_BREAK_TIES = families("topk sort median nanmedian kthvalue mode scatter index_copy index_put")


@dataclass(frozen=True)
class Use:
    """An op at one line of source, in one dtype."""

    op: str
    dtype: str
    file: str | None
    line: int | None


def arithmetic_dtype(op: OpOverload, op_class: str | None, args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """The floating dtype that a call computes in, or None where no device could do it differently."""
    tensors = tensors_in((args, kwargs))
    if str(kwargs.get("device") or "cpu") != "cpu" or not all(tensor.is_cpu for tensor in tensors):
        return None
    # A gradient is handed empty tensors in place of those that its forward op had no need to save.
    if not all(tensor.numel() for tensor in (tensors[:1] if "_backward" in op.name() else tensors)):
        return None
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    asked = kwargs.get("dtype")
    if op_class == "cast":
        target = tensors[0].dtype if len(tensors) > 1 else asked
        to_integer = target is not None and not (
            target.is_floating_point or target.is_complex or target == torch.bool
        )
        dtype = tensors[-1].dtype if to_integer else None
    elif op_class == "range":
        fractional = family(str(op)) != "arange" or any(isinstance(argument, float) for argument in args)
        dtype = asked or (torch.get_default_dtype() if fractional else None)
        if family(str(op)) in _SPACED and asked and not (asked.is_floating_point or asked.is_complex):
            dtype = torch.float32  # Its step is a fraction all the same.
    elif floats:
        sized = [tensor.dtype for tensor in floats if tensor.ndim] or [tensor.dtype for tensor in floats]
        dtype = asked or (
            functools.reduce(torch.promote_types, sized) if op_class == "pointwise" else sized[0]
        )
    else:  # Integers give an exact result, unless the op makes floats of them or must break their ties.
        name = family(str(op))
        exact = name in _KEEP_INTEGERS or kwargs.get("rounding_mode") is not None
        inexact = (op_class == "pointwise" and not exact) or name in _BREAK_TIES
        dtype = torch.get_default_dtype() if inexact else None
    return dtype if name_of(dtype) in FLOATS else None


def _is_plain(tensor: Tensor) -> bool:
    """A tensor on another device is that device's business, and so needs no model."""
    dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_complex()
    return not tensor.is_cpu or (dense and type(tensor) in (Tensor, torch.nn.Parameter))


def _is_integral(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and value.is_cpu and not (value.is_floating_point() or value.is_complex())
    )


def _lacks_integers(policy: Policy, op: str) -> bool:
    modelled = policy.decide("model", Site(op, "int64", conditions=frozenset(["integers"]))).get("modelled")
    return modelled is not None and not modelled.value


class Interceptor(DispatchMode):
    """Finds the ops that a device may compute in its own way."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._kinds: dict[Any, tuple[bool, str | None]] = {}
        self._floats_only: set[Any] = set()
        self._classes = policy
        self.unmodelled: set[str] = set()
        """Ops that no rule describes. They ran on PyTorch's CPU kernels."""
        self.exempt: set[str] = set()
        """Those of them where a rule says that the device's result may be far from the CPU's."""

    def report_exempt(self, op: str) -> None:
        self.unmodelled.add(op)
        self.exempt.add(op)

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if op not in self._kinds:
            kind = self._classes.class_of(str(op))
            computes = kind not in SAME_EVERYWHERE or has_traits(str(op))
            draws = "rrelu" in str(op)  # Simulating runs an op twice, which would use up random numbers.
            self._kinds[op] = isinstance(op, OpOverload) and computes and not draws, kind
            if _lacks_integers(self._classes, str(op)):
                self._floats_only.add(op)
        if op in self._floats_only and args and _is_integral(args[0]):
            self.report_exempt(str(op))
        matters, kind = self._kinds[op]
        if not matters:
            return op(*args, **kwargs)
        # In inference mode, composite ops arrive whole. Elsewhere they arrive as their parts.
        if (parts := decomposed(self, op, args, kwargs)) is not NotImplemented:
            return parts
        if not all(map(_is_plain, tensors_in((args, kwargs)))):
            self.unmodelled.update([str(op)] if kind not in SAME_EVERYWHERE else [])
            return op(*args, **kwargs)
        dtype = arithmetic_dtype(op, kind, args, kwargs)
        return op(*args, **kwargs) if dtype is None else self.compute(op, args, kwargs, dtype, kind)

    def compute(
        self, op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype, kind: str | None
    ) -> Any:
        raise NotImplementedError
