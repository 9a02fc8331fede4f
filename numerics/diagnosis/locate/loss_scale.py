"""Gradients that are too small for float16, and the loss scale that lifts them into its range."""

import math
from dataclasses import dataclass, replace

import torch
from torch import fx

from numerics._support.formats.floats import FORMATS
from numerics._support.tensors import results_of
from numerics.comparison.calls import Calls
from numerics.comparison.checker import check_calls
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.request import Request
from numerics.diagnosis.locate.shadow import Shadow
from numerics.diagnosis.locate.suspects import Suspect
from numerics.model.program.nodes import info, is_op
from numerics.model.program.program import Program
from numerics.reference.judge.measure import measure
from numerics.reference.judge.records import PASS, Result
from numerics.reference.spreads.spread import size_of
from numerics.runners.runner import Runner

_HALF = FORMATS["float16"]
_USUAL = 2.0**16
"""Where `GradScaler` starts."""
_HEADROOM = 8
_LOST = 8 * _HALF.roundoff
"""Rounding that costs this much is that of subnormal values."""


@dataclass(frozen=True)
class Underflow:
    """The first op of a backward whose result is too small for float16."""

    suspect: Suspect
    largest: float
    """Of all that the backward holds in float16."""

    def scales(self) -> list[float]:
        """Powers of two under which nothing overflows, the more usual ones first."""
        top = 2.0 ** min(math.floor(math.log2(_HALF.max / self.largest)), 100)
        return [
            number
            for number in dict.fromkeys((min(top / _HEADROOM, _USUAL), top / _HEADROOM, top))
            if number > 1
        ]


def find_underflow(program: Program, reference: Reference, reaching: set[fx.Node]) -> Underflow | None:
    """The first of these backward ops whose true result float16 cannot hold."""
    shadow, first, largest = Shadow(program, reference), None, 0.0
    scaled = set(filter(_is_cotangent, shadow.leaves))
    for node in program.nodes[:-1]:
        scaled.update(node.users if node in scaled else ())
    for node in filter(is_op, program.nodes):
        values = results_of(shadow.advance(node))
        for value, dtype in zip(values, info(node).dtypes if node in scaled else (), strict=False):
            if dtype != torch.float16 or not value.numel():
                continue
            sizes, stored = size_of(value), value.to(dtype)
            largest = max(largest, float(sizes.max()))
            is_suspect = float(sizes.max()) < _HALF.max and node in reaching and not first
            if is_suspect and (error := measure(stored, value).relative_l2) > _LOST:
                tiny = (sizes > 0) & (sizes < _HALF.smallest_normal)
                text = (
                    f"{int(tiny.sum()):,} of {value.numel():,} gradients are below float16's "
                    f"{_HALF.smallest_normal:.3g}, and {int((tiny & (stored == 0)).sum()):,} become 0; "
                    f"the largest is {float(sizes.max()):.3g}"
                )
                first = Suspect(node, "underflow", text, error)
    cotangents = (value for leaf, value in shadow.leaves.items() if leaf in scaled and _is_half(leaf))
    largest = max([largest, *(float(cotangent.abs().max()) for cotangent in cotangents)])
    return Underflow(first, largest) if first else None


def _is_cotangent(leaf: fx.Node) -> bool:
    return (info(leaf).label or "").startswith("cotangent ")


def _is_half(leaf: fx.Node) -> bool:
    return info(leaf).dtypes == (torch.float16,)


def mending_scale(
    underflow: Underflow, calls: Calls, request: Request, runner: Runner
) -> tuple[float, Result] | None:
    """A scale under which every call passes on the backend itself."""
    assert calls.target.gradients is not None
    for scale in underflow.scales():
        runner.progress(f"trial of the loss scale {scale:.0f}")
        target = replace(calls.target, gradients=replace(calls.target.gradients, scale=scale))
        try:
            result = check_calls(Calls(target, calls.samples, request), runner, "").result
        except NoReferenceError:
            return None
        if result.verdict == PASS:
            return scale, result
    return None
