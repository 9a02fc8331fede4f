"""Faults in which every op is right, and the dtype is too narrow for the values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import format_of, is_wider, name_of
from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import tensors_in
from numerics.diagnosis.locate.suspects import Suspect, computes, consumers, origins
from numerics.model.casts.kept_ops import is_cast
from numerics.model.program.nodes import float_dtypes, info, op_of
from numerics.policy.ops import family, op_class
from numerics.reference.judge.measure import measure
from numerics.reference.spreads.spread import size_of

_AMPLIFIES = 6
"""An op that multiplies an error by less is well conditioned: a square doubles it, and GELU triples it."""
_BLOWS_UP = 64
"""An error that grows this much in a pointwise op comes from a steep place, such as 1/x near zero."""
_FEW_DIGITS = 4
"""A subnormal value that errs by this many roundoffs has lost two bits or more."""
_BULK = 0.1
"""Most tensors have a few subnormal values. They matter from this share on."""
_PHASE = 0.05
"""A gap of this size matters in an angle, however large the value is."""
_CANCELLING = frozenset(("add", "sub", "rsub", "addcmul", "lerp", "log", "cdist", "diff"))
_SUMMING = frozenset(("reduction", "scan", "scatter", "matmul", "convolution", "pooling", "norm"))


def first_float(value: Any) -> Tensor | None:
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)


def overflowing(value: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    """The finite elements that `dtype` turns into infinities, if there are any."""
    form = format_of(dtype)
    if form is None or dtype is None or not value.is_floating_point() or not value.numel():
        return None
    low, high = value.aminmax()
    if -form.max <= float(low) and float(high) <= form.max:
        return None
    lost = value.isfinite() & ~value.to(dtype).isfinite()
    return lost if bool(lost.any()) else None


def as_stored(value: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`value` rounded to `dtype`, except where it overflows, which is a fault of its own."""
    if dtype is None or not value.is_floating_point() or value.dtype == dtype:
        return value
    lost = overflowing(value, dtype)
    return value.to(dtype) if lost is None else torch.where(lost, value, value.to(dtype).to(value.dtype))


def _range_text(value: Tensor, lost: Tensor, dtype: torch.dtype | None) -> str:
    form = format_of(dtype)
    assert form is not None
    return (
        f"{int(lost.sum()):,} of {value.numel():,} values pass {form.name}'s {form.max:.6g}; "
        f"the largest is {float(size_of(value).max()):.6g}"
    )


def overflow(node: fx.Node, value: Tensor) -> Suspect | None:
    dtype = info(node).dtypes[0]
    if (lost := overflowing(value, dtype)) is None:
        return None
    text = _range_text(value, lost, dtype)
    weighs = any(op_class(op_of(consumer)) in ("softmax", "attention") for consumer in consumers(node))
    if weighs and value.ndim and (rows := int((value.to(dtype) == -math.inf).all(-1).sum())):
        text = f"{rows:,} rows become all -inf before a softmax: {text}"
        return Suspect(node, "masked_row", text, math.inf, out_of_range=True)
    return Suspect(node, "overflow", text, math.inf, out_of_range=True)


def damaged_leaves(leaves: Mapping[fx.Node, Any]) -> Iterator[Suspect]:
    """Weights and inputs that the cast overflows. Each is blamed on the ops that read it."""
    for leaf, value in leaves.items():
        dtype = next(iter(info(leaf).dtypes), None)
        lost = overflowing(value, dtype) if isinstance(value, Tensor) else None
        if lost is not None and (readers := consumers(leaf)):
            cause = "constant_out_of_range" if leaf.op == "get_attr" else "input_out_of_range"
            text = f"the cast damages {info(leaf).label}: {_range_text(value, lost, dtype)}"
            first, *others = sorted(readers)
            yield Suspect(first, cause, text, math.inf, others=tuple(others), out_of_range=True)


def round_trip(node: fx.Node, value: Tensor) -> Suspect | None:
    """A cast that rounds counts or angles, which only wider ops read. Those ops then see no narrow input."""
    if not is_cast(node) or not (own := float_dtypes(node)) or not (readers := consumers(node)):
        return None
    if not all(any(is_wider(name, own[0]) for name in float_dtypes(reader)) for reader in readers):
        return None
    stored = as_stored(value, info(node).dtypes[0]).double()
    gaps = size_of(stored - value).flatten()
    following = (*readers, *(later for reader in readers for later in consumers(reader)))
    is_angle = any(family(op_of(other)) in ("sin", "cos", "polar") for other in following)
    if float(gaps.max()) < _PHASE or not (is_angle or not float_dtypes(node.all_input_nodes[0])):
        return None
    before, after = (float(tensor.flatten()[gaps.argmax()]) for tensor in (value, stored))
    text = (
        f"the cast to {own[0]} moves {int(gaps.count_nonzero()):,} of {value.numel():,} values, "
        f"such as {before:.6g} to {after:.6g}, before {op_of(min(readers))} reads them in a wider dtype"
    )
    return Suspect(node, "not_representable", text, float(gaps.max()))


def amplification(
    node: fx.Node,
    exact: Tensor,
    shaken: Tensor,
    inputs: Mapping[fx.Node, tuple[Tensor, Tensor]],
    least: float,
) -> Suspect | None:
    """`shaken` is the op on `inputs` as they are stored, each given as (exact, stored).

    An error below `least` is of no interest.
    """
    if not inputs or shaken.shape != exact.shape:
        return None
    discrete = not (exact.is_floating_point() or exact.is_complex())
    error = float((shaken != exact).double().mean()) if discrete else measure(shaken, exact).relative_l2
    if not error > (0 if discrete else least):
        return None
    inherited = {node: measure(stored, wide).finite_relative_l2 for node, (wide, stored) in inputs.items()}
    source = max(inherited, key=inherited.__getitem__)
    growth = f"an input error of {inherited[source]:.2g} becomes {error:.2g}"
    for other, (wide, stored) in inputs.items():
        if suspect := _underflow(node, other, wide, stored, error, inherited[other]):
            return suspect
    if discrete or op_class(op_of(node)) == "comparison" or family(op_of(node)) == "floor_divide":
        flipped = int((shaken != exact).sum()) if discrete else 0
        text = f"{flipped:,} of {exact.numel():,} results flip on an input error of {inherited[source]:.2g}"
        amplifies = discrete or error > _AMPLIFIES * inherited[source]
        return Suspect(node, "flipped_threshold", text if discrete else growth, error) if amplifies else None
    if error < _AMPLIFIES * inherited[source]:
        return None
    wide, stored = inputs[source]
    largest = float(size_of(wide).max())
    if family(op_of(node)) in _CANCELLING or op_class(op_of(node)) in _SUMMING:
        sizes = f"inputs reach {largest:.4g} and results {float(size_of(exact).max()):.4g}"
        return Suspect(node, "cancellation", f"{growth}; {sizes}", error)
    gap = float(size_of(stored.double() - wide).max())
    text = (
        f"values up to {largest:.4g} are off by up to {gap:.3g} in "
        f"{name_of(info(source).dtypes[0])}; in {op_of(node)}, {growth}"
    )
    return _blame_maker(node, source, "not_representable", text, error)


def _underflow(
    node: fx.Node, source: fx.Node, wide: Tensor, stored: Tensor, error: float, inherited: float
) -> Suspect | None:
    form = format_of(info(source).dtypes[0])
    assert form is not None
    blown_up = (
        error > _BLOWS_UP * max(inherited, roundoff(info(source).dtypes[0]))
        and op_class(op_of(node)) == "pointwise"
        and family(op_of(node)) not in ("add", "sub", "rsub", "sin", "cos")
    )
    if not (blown_up or inherited > 2 * _FEW_DIGITS * form.roundoff):
        return None
    tiny = (
        (wide != 0)
        & (wide.abs() < form.smallest_normal)
        & ((stored - wide).abs() > _FEW_DIGITS * form.roundoff * wide.abs())
    )
    zeroed = int((tiny & (stored == 0)).sum())
    if not bool(tiny.any()) or not (blown_up or int(tiny.count_nonzero()) > _BULK * tiny.numel()):
        return None
    text = (
        f"{int(tiny.sum()):,} of {wide.numel():,} values are below "
        f"{form.name}'s {form.smallest_normal:.3g}, down to "
        f"{float(wide[tiny].abs().min()):.3g}, and {zeroed:,} become 0; "
        f"{op_of(node)} is then off by {error:.2g}"
    )
    return _blame_maker(node, source, "underflow", text, error)


def _blame_maker(node: fx.Node, source: fx.Node, cause: str, text: str, error: float) -> Suspect:
    """Blame the op that made the value which `node` reads, or `node` itself for a weight."""
    makers = [source] if computes(source) or source.op != "call_function" else origins(source)
    if maker := next(filter(computes, makers), None):
        return Suspect(maker, cause, text, error, others=(node,))
    if weight := next(
        (other for other in makers if other.op == "get_attr" and info(other).dtypes == info(source).dtypes),
        None,
    ):
        cause = "constant_out_of_range" if cause == "underflow" else cause
        text = f"the cast damages {info(weight).label}: {text}"
    return Suspect(node, cause, text, error)
