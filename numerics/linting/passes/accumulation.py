"""Sums in the policy's accumulator: up from half precision, and down from float64."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import FLOATS, FORMATS, HALVES, is_wider, name_of
from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import OpOverload, is_mutating, with_arguments
from numerics.linting.destinations import destinations
from numerics.linting.findings import lint_program
from numerics.linting.passes.nodes import arguments_of, aten, dtype_of, is_cast, module_of, users_of, value_of
from numerics.linting.passes.rewrites import (
    Context,
    Emit,
    Graphs,
    Rewrite,
    Step,
    cast,
    picking,
    rewritten,
    with_parts,
)
from numerics.linting.passes.variance import in_two_passes
from numerics.model.program.locations import source_line
from numerics.model.program.nodes import op_of
from numerics.policy.load import PolicyLike
from numerics.policy.ops import family

_ALWAYS = ("reduction", "scan", "softmax", "norm", "pooling")
"""Compilers lower these to loops in the op's own dtype. Products go to libraries that know better."""
_FLOAT64_RULES = ("f64-upcast", "needless-f64")


def set_accumulation(program: Graphs, policy: PolicyLike = None, *, backend: str | None = None) -> Graphs:
    """Compute each sum in the policy's accumulator, through explicit casts. No result changes its dtype."""
    return rewritten(program, find_accumulations, policy, backend)


def find_accumulations(graph: fx.Graph, context: Context) -> Iterator[Rewrite]:
    taken: set[fx.Node] = set()
    for region in _float64_regions(graph):
        if rewrite := _narrowed(region, context):
            taken.update(rewrite.steps)
            yield rewrite
    # Torch-MLIR computes every variance in float64, whatever it is cast to first.
    to_mlir = destinations(context.backend, context.policy)[0].facts.lowering == "mlir"
    for node in (value for value in graph.nodes if value not in taken and _is_plain(value)):
        if rewrite := (_without_variance(node, context) if to_mlir else None) or _widened(node, context):
            yield rewrite


def _without_variance(node: fx.Node, context: Context) -> Rewrite | None:
    floats = _floats(node)
    if not floats or floats[0] == "float64" or not (rewrite := in_two_passes(node, "float32")):
        return None
    return None if _is_meant(node, floats[0], context) else rewrite


def _floats(node: fx.Node) -> list[str]:
    return [name for tensor in tensors_in(value_of(node)) if (name := name_of(tensor.dtype)) in FLOATS]


def _widest(names: Collection[str]) -> str:
    return max(names, key=lambda name: FORMATS[name].precision)


def _is_plain(node: fx.Node) -> bool:
    """Whether the node is an ATen op that would do the same on copies of its inputs in another dtype."""
    if (
        not isinstance(node.target, OpOverload)
        or is_mutating(node.target)
        or node.target.namespace not in ("aten", "prims")
    ):
        return False
    given = arguments_of(node)
    updates = given.get("running_mean") is not None and given.get("training", given.get("use_input_stats"))
    is_complex = any(
        tensor.is_complex() for part in (node, *node.all_input_nodes) for tensor in tensors_in(value_of(part))
    )
    return not (updates or is_complex or op_of(node) == "aten.view.dtype")


def _in_dtype(
    node: fx.Node, old: Collection[str], dtype: torch.dtype, emit: Emit, new: Callable[[Any], Any]
) -> Any:
    """The node, with `dtype` for each input and `dtype=` argument that is one of `old`."""

    def retyped(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return cast(emit, new(argument), dtype) if name_of(dtype_of(argument)) in old else new(argument)
        return dtype if isinstance(argument, torch.dtype) and name_of(argument) in old else argument

    assert isinstance(node.target, OpOverload)
    call: tuple[Any, Any] = fx.node.map_aggregate((node.args, node.kwargs), retyped)
    if arguments_of(node).get("half_to_float"):
        call = with_arguments(node.target, *call, half_to_float=False)
    return emit(node.target, *call[0], **call[1])


def _widened(node: fx.Node, context: Context) -> Rewrite | None:
    if not (floats := _floats(node)) or (dtype := floats[0]) == "float64":
        return None
    is_add = op_of(node) == "aten.add.Tensor"
    data = next((name for operand in node.all_input_nodes for name in _floats(operand)), dtype)
    site = context.site(node, _widest([data, dtype]), "aten.sum.default" if is_add else None)
    required = context.policy.setting("require", "accumulate", site).value
    if not required or not is_wider(required, dtype):
        return None
    if context.policy.class_of(op_of(node)) not in _ALWAYS and node.name not in _too_narrow(context):
        return None
    wide, narrow = getattr(torch, required), [name for name in FLOATS if is_wider(required, name)]

    def and_back(emit: Emit, new: Callable[[Any], Any]) -> Any:
        results, old = _in_dtype(node, narrow, wide, emit, new), value_of(node)
        if isinstance(old, Tensor):
            return cast(emit, results, old.dtype)
        return [
            result if like is None else cast(emit, result, like.dtype)
            for result, like in zip(results, old, strict=True)
        ]

    steps, results = with_parts(node, and_back)
    waiting = [node] if is_add else []
    while waiting:  # A sum that is written as a chain of adds.
        for source in waiting.pop().all_input_nodes:
            if (
                source.target is node.target
                and dtype_of(source) == dtype_of(node)
                and len(users_of(source)) == 1
            ):
                steps[source] = functools.partial(_in_dtype, source, narrow, wide)
                waiting.append(source)
    return Rewrite(f"accumulates in {required}, not {dtype}", node, steps, results)


def _too_narrow(context: Context) -> set[str]:
    """The nodes whose accumulator the linter finds too narrow, in the graph or on the backend's device."""
    if "narrow" not in context.memo:
        findings = lint_program(context.program, context.policy, context.backend)
        context.memo["narrow"] = {
            finding.node for finding in findings if finding.rule == "narrow-accumulation"
        }
    return set(context.memo["narrow"])


def _float64_regions(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Each set of connected nodes that give float64."""
    left = {node: None for node in graph.nodes if "float64" in _floats(node)}
    while left:
        region = [left.popitem()[0]]
        for node in region:
            for value in (*node.all_input_nodes, *node.users):
                if value in left:
                    del left[value]
                    region.append(value)
        yield sorted(region)


def _narrowed(region: list[fx.Node], context: Context) -> Rewrite | None:
    """A detour through float64: it starts from narrower data, and every result comes back."""
    inside = set(region)
    exits = list({user: None for node in region for user in users_of(node) if user not in inside})
    if not all(
        _is_plain(node) or (node.target is operator.getitem and node.args[0] in inside) for node in region
    ):
        return None
    comes_back = [node for node in exits if is_cast(node) and _floats(node) and node.args[0] in inside]
    sizes = [node for node in exits if op_of(node).startswith("aten.sym_")]
    if not comes_back or len(comes_back) + len(sizes) < len(exits):
        return None
    entries = {source for node in region for source in node.all_input_nodes if source not in inside}
    sources = {name for entry in entries for name in _floats(entry)}
    # Positions grow with the size, so float32 may do for the example and for nothing longer.
    counts = any(dtype_of(entry) and not _floats(entry) for entry in entries) or any(
        family(op_of(node)) in ("arange", "iota", "linspace") for node in region
    )
    if counts and any(
        isinstance(size, torch.SymInt)
        for node in region
        for tensor in tensors_in(value_of(node))
        for size in tensor.shape
    ):
        return None
    data = _widest(sources or {name for node in comes_back for name in _floats(node)})
    if any(_is_meant(node, data, context) for node in region):
        return None
    steps: dict[fx.Node, Step] = {node: _narrowing(node) for node in region}
    for other in comes_back:
        steps[other] = functools.partial(_leaving, other)
    for other in sizes:
        steps[other] = _narrowing(other)
    sums = (
        node
        for node in region
        if context.policy.setting("require", "accumulate", context.site(node, data)).value
    )
    named = next(sums, next((node for node in region if not is_cast(node)), region[0]))
    return Rewrite(
        "computes in float32, not float64", named, steps, [*comes_back, *sizes], narrows_to="float32"
    )


def _is_meant(node: fx.Node, data: str, context: Context) -> bool:
    """Whether the policy asks for float64 here, or says that it may stay."""
    policy, decided = context.policy, context.policy.decide("require", context.site(node, data))
    if any(key in decided and decided[key].value == "float64" for key in ("accumulate", "widest")):
        return True
    rule = _FLOAT64_RULES[data not in HALVES]
    place = {"op": op_of(node), "module": module_of(node), "backend": context.backend}
    return policy.severity(rule).value == "off" or bool(
        policy.suppressing(rule, files=source_line(node)[:1], **place)
    )


def _narrowing(node: fx.Node) -> Step:
    if node.target is operator.getitem:
        return picking(node)
    if is_cast(node):
        return lambda emit, new: _moved(node, cast(emit, new(node.args[0]), torch.float32), emit)
    return functools.partial(_in_dtype, node, ["float64"], torch.float32)


def _leaving(node: fx.Node, emit: Emit, new: Callable[[Any], Any]) -> Any:
    """Always a copy, as it was, since a later op may write to it."""
    return _moved(node, emit(aten._to_copy.default, new(node.args[0]), dtype=dtype_of(node)), emit)


def _moved(node: fx.Node, value: Any, emit: Emit) -> Any:
    device = value_of(node).device
    return value if value_of(value).device == device else emit(aten._to_copy.default, value, device=device)
