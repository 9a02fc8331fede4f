"""Floating ranges, built from an integer iota."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import FORMATS, name_of
from numerics._support.torch_internals import OpOverload
from numerics._support.torch_internals.graph_edits import largest
from numerics.linting.passes.nodes import arguments_of, aten, dtype_of, is_cast, users_of, value_of
from numerics.linting.passes.rewrites import Context, Emit, Graphs, Rewrite, Step, cast, rewritten
from numerics.model.program.nodes import op_of
from numerics.policy.load import PolicyLike
from numerics.policy.ops import family

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_FINEST = 2**16
"""The largest power of two that a start and a step are scaled by to make them whole."""
_LONGEST = 2**24


@dataclass(frozen=True)
class _Range:
    nodes: tuple[fx.Node, ...]
    """The `arange` or `iota`, then any steps in float64 up to the cast that ends them."""
    start: Any
    step: Any


def integer_arange(program: Graphs, policy: PolicyLike = None, *, backend: str | None = None) -> Graphs:
    """Build each floating `arange` from integers and with no float64, where that gives the same values."""
    return rewritten(program, find_ranges, policy, backend)


def find_ranges(graph: fx.Graph, context: Context) -> Iterator[Rewrite]:
    for node in graph.nodes:
        if (found := _range_from(node)) and (step := _fixed(found) if _is_fixed(node) else _open(found)):
            steps: dict[fx.Node, Step] = {other: lambda emit, new: None for other in found.nodes}
            last = found.nodes[-1]
            yield Rewrite("built from an integer iota", node, {**steps, last: step}, [last], exact=True)


def _range_from(node: fx.Node) -> _Range | None:
    is_arange = (
        family(op_of(node)) == "arange" and isinstance(node.target, OpOverload) and "out" not in node.kwargs
    )
    if not is_arange and op_of(node) != "prims.iota.default":
        return None
    given = arguments_of(node)
    found = _Range((node,), given.get("start", 0), given.get("step", 1))
    while dtype_of(last := found.nodes[-1]) not in _NARROW:
        if (
            len(users := users_of(last)) != 1
            or users[0].all_input_nodes != [last]
            or users[0].args[0] is not last
        ):
            return None
        user, start, step = users[0], found.start, found.step
        if not is_cast(user):
            if dtype_of(last) != torch.float64 or not _is_fixed(node) or user.kwargs or len(user.args) != 2:
                return None
            if op_of(user) not in ("aten.mul.Tensor", "aten.add.Tensor") or not isinstance(
                by := user.args[1], int | float
            ):
                return None
            start, step = (start * by, step * by) if op_of(user) == "aten.mul.Tensor" else (start + by, step)
        elif torch.float64 not in (dtype_of(last), dtype_of(user)):
            return None
        found = replace(found, nodes=(*found.nodes, user), start=start, step=step)
    return found


def _is_fixed(node: fx.Node) -> bool:
    return not node.all_input_nodes


def _fixed(found: _Range) -> Step | None:
    """The values are known, so each form is simply tried."""
    like = value_of(found.nodes[-1])
    if (length := like.numel()) > _LONGEST:
        return None
    wanted = None
    for node in found.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: wanted)  # noqa: B023
        wanted = node.target(*args, **{**kwargs, **({"device": "cpu"} if "device" in kwargs else {})})  # type: ignore[operator]
    forms = [functools.partial(_stepped, found.start, found.step, length, like.dtype)]
    if (scale := _scale(found.start, found.step)) and max(
        abs(found.start), abs(found.step) * length
    ) * scale < 2**53:
        start, step = int(found.start * scale), int(found.step * scale)
        forms.insert(0, functools.partial(_scaled, start, start + step * length, step, scale, like.dtype))
    for form in forms:
        if isinstance(wanted, Tensor) and _identical(form(operator.call, "cpu"), wanted):
            return lambda emit, new: form(emit, like.device)
    return None


def _identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) and torch.equal(first.signbit(), second.signbit())


def _open(found: _Range) -> Step | None:
    """A bound is a size. The form is exact for any, as long as the dtype holds every value."""
    node, like = found.nodes[0], value_of(found.nodes[-1])
    bounds: list[Any] = [found.start, arguments_of(node).get("end"), found.step]
    sizes = [value_of(other) for other in bounds if isinstance(other, fx.Node)]
    numbers = [value for value in bounds if not isinstance(value, fx.Node)]
    if (
        None in bounds
        or not all(isinstance(size, torch.SymInt) for size in sizes)
        or not (scale := _scale(*numbers))
    ):
        return None
    if like.dtype != torch.float32:
        reach = max([*map(abs, numbers), *(largest(sign * size) for size in sizes for sign in (1, -1))])
        if reach * scale > 2 ** FORMATS[name_of(like.dtype)].precision:
            return None

    def build(emit: Emit, new: Callable[[Any], Any]) -> Any:
        start, end, step = (
            (emit(operator.mul, new(other), scale) if scale > 1 else new(other))
            if isinstance(other, fx.Node)
            else int(other * scale)
            for other in bounds
        )
        return _scaled(start, end, step, scale, like.dtype, emit, like.device)

    return build


def _scale(*numbers: float) -> int | None:
    """The power of two that makes all of `numbers` whole."""
    if not all(map(math.isfinite, numbers)):
        return None
    scale = max((Fraction(number).denominator for number in numbers), default=1)
    return scale if scale <= _FINEST else None


def _scaled(start: Any, end: Any, step: Any, scale: int, dtype: torch.dtype, emit: Emit, device: Any) -> Any:
    values = emit(aten.arange.start_step, start, end, step, dtype=torch.int64, device=device)
    if scale > 1:
        values = emit(aten.mul.Tensor, cast(emit, values, torch.float32), 1 / scale)
    return cast(emit, values, dtype)


def _stepped(start: float, step: float, length: int, dtype: torch.dtype, emit: Emit, device: Any) -> Any:
    values = emit(aten.mul.Tensor, _scaled(0, length, 1, 1, torch.float32, emit, device), step)
    return cast(emit, emit(aten.add.Tensor, values, start) if start else values, dtype)
