"""From the places where two graphs part to culprits: those that do harm, in the candidate's terms."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from numerics.diagnosis.locate.parting.differences import DIVERGENCE, Difference, Explainer
from numerics.diagnosis.locate.parting.layouts import Layout, put_in
from numerics.diagnosis.locate.parting.values import ancestors
from numerics.diagnosis.locate.parting.walk import Parting, Walk, place_of
from numerics.diagnosis.locate.suspects import consumers
from numerics.diagnosis.records import Culprit
from numerics.diagnosis.search.limits import Budget
from numerics.diagnosis.search.minimise import Outcome
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import info, is_op, op_of
from numerics.model.program.program import Program
from numerics.policy.ops import op_class
from numerics.reference.truth import WideInterpreter
from numerics.runners.sessions.traced import CALLS, OPAQUE, ModuleCall

Judge = Callable[[Mapping[str, Tensor]], Outcome]
"""Says how outputs do, given by the target's names."""
Watcher = Callable[[fx.Node, Any], Any]
_NEAR = 12


def run_watched(program: Program, inputs: Sequence[Tensor], watch: Watcher, wide: bool) -> dict[str, Tensor]:
    """The outputs, in float64 or as written, where `watch` gives the value to go on with at each node."""
    interpreter = WideInterpreter(program) if wide else Interpreter()
    interpreter.seen = watch  # type: ignore[method-assign, assignment]
    return dict(zip(program.output_names, interpreter.run(program, inputs), strict=True))


def is_opaque(parting: Parting) -> bool:
    """Whether it came from outside PyTorch, so that mending an earlier one leaves it as it was."""
    return any(node.meta.get(OPAQUE) for node in parting.region)


def harmful(walk: Walk, judge: Judge, budget: Budget) -> list[tuple[Parting, float | None]]:
    """The partings that fail the outputs by themselves, each with the error that it gives them.

    That is measured in the target, with the candidate's value put in. Those of one line go in together.
    """
    groups: dict[Any, list[Parting]] = {}
    is_spoilt = False
    for parting in sorted(walk.partings, key=lambda parting: parting.node):
        if not (is_spoilt and is_opaque(parting)):
            groups.setdefault(place_of(parting.node), []).append(parting)
        is_spoilt |= parting.error > 10 * parting.standing.tolerance
    outcomes = {
        place: judge(_with_errors(walk, group)) if number == 0 or budget.take() else Outcome(False, math.nan)
        for number, (place, group) in enumerate(groups.items())
    }
    target = walk.target.program
    plain = judge(
        {name: walk.target[node] for name, node in zip(target.output_names, target.outputs, strict=True)}
    )
    if not plain.passed:  # Rounding the weights fails the outputs already.
        outcomes = {place: one for place, one in outcomes.items() if not one.error <= 2 * plain.error}
    kept = {place for place, outcome in outcomes.items() if not outcome.passed}
    if not kept and len(outcomes) > 1 and judge(_with_errors(walk, walk.partings)).failed:  # They add up.
        most = max(outcome.error for outcome in outcomes.values())
        kept = {place for place, outcome in outcomes.items() if outcome.error > most / 3}
    found = []
    for place in kept:
        most, error = max(parting.error for parting in groups[place]), outcomes[place].error
        own = (p for p in groups[place] if p.error > min(most / 100, 10 * p.standing.tolerance))
        found += [(parting, None if math.isnan(error) else error) for parting in own]
    return sorted(found, key=lambda entry: entry[0].node)


def _with_errors(walk: Walk, partings: Sequence[Parting]) -> dict[str, Tensor]:
    at: dict[fx.Node, list[Parting]] = {}
    for parting in partings:
        at.setdefault(parting.counterpart, []).append(parting)

    def spoil(node: fx.Node, value: Any) -> Any:
        for parting in at.get(node, ()):
            value = _plus_error(value, parting.layout, walk.given(parting), walk.wanted(parting))
        return value

    return run_watched(walk.target.program, walk.target.inputs, spoil, wide=True)


def _plus_error(value: Tensor, layout: Layout, own: Tensor, true: Tensor) -> Tensor:
    places = layout(torch.arange(value.numel()).view(value.shape)).flatten()
    flat = value.flatten().to(true.dtype if not true.is_floating_point() else torch.float64, copy=True)
    if own.shape != true.shape:
        return own
    own, true = own.flatten().to(flat.dtype), true.flatten().to(flat.dtype)
    is_number = own.is_floating_point() or own.is_complex()
    flat[places] = torch.where(true.abs() < 1e8, flat[places] + (own - true), own) if is_number else own
    return flat.view(value.shape)


def mended(walk: Walk, partings: Iterable[Parting], wide: bool = False) -> dict[fx.Node, Tensor]:
    """The candidate's outputs, in its own dtypes unless `wide`, with the target's values put in."""
    at, program = {parting.node: parting for parting in partings}, walk.own.program

    def mend(node: fx.Node, value: Any) -> Any:
        if node not in at:
            return value
        # A narrow cast would round the true value too.
        is_widened = walk.narrows(node) and all(is_op(n) and op_class(op_of(n)) == "cast" for n in node.users)
        return put_in(value.double() if is_widened else value, walk.wanted(at[node]), at[node].crop)

    return dict(zip(program.outputs, run_watched(program, walk.own.inputs, mend, wide).values(), strict=True))


def explained(
    walk: Walk, found: Sequence[tuple[Parting, float | None]]
) -> Iterator[tuple[Difference, float | None]]:
    """One difference for each module and line, at the first call of it that is wrong."""
    hints, seen, parted = dict[Any, int](), set[Any](), {parting.node for parting, _ in found}
    for parting, effect in found:
        if (key := (place := place_of(parting.node), info(parting.node).module)) not in seen:
            difference, hints[place] = Explainer(walk, parting).explained(hints.get(place))
            blamed = "blamed", place_of(difference.node), info(difference.node).module
            if not (blamed in seen or _is_echo(walk, difference, parted - {parting.node})):
                yield difference, effect
            seen |= {key, blamed}


def _is_echo(walk: Walk, difference: Difference, parted: set[fx.Node]) -> bool:
    """Whether it is the target's own elementwise code, just after a parting that was mended only in part."""
    node, other = difference.node, difference.counterpart
    is_same_code = info(node).file and place_of(node)[:2] == place_of(other)[:2]
    if not (is_same_code and difference.cause == DIVERGENCE and op_class(op_of(node)) == "pointwise"):
        return False
    return not parted.isdisjoint(ancestors(node, walk.has_weights, _NEAR))


def culprit_of(difference: Difference, confirmed: bool, effect: float | None) -> Culprit:
    node, other = difference.node, difference.counterpart
    call = _calls(node)[-1]
    if difference.gap:
        node, call = _between(node, *difference.gap, other)
    is_outer = call.file and call != _calls(node)[-1]
    file, line = (call.file, call.line) if is_outer else (info(node).file, info(node).line)
    return Culprit(
        op_of(node),
        call.module,
        file,
        line,
        difference.cause,
        confirmed and difference.is_pinned,
        difference.text,
        node.name,
        effect,
        backward=info(node).backward,
        counterpart=_counterpart(call.module, other),
        call=call.number if CALLS in node.meta else None,
    )


def _calls(node: fx.Node) -> list[ModuleCall]:
    """The running modules, outermost first. A function that is no module's is the root."""
    if node.op == "output":
        return []
    details, calls = info(node), node.meta.get(CALLS)
    if calls is None:
        return [ModuleCall(path, 0, details.file, details.line) for path in _paths(details.module)]
    is_rooted = calls and not calls[0].module
    return calls if is_rooted else [ModuleCall("", 0, details.file, details.line), *calls]


def _paths(module: str) -> list[str]:
    parts = module.split(".") if module else []
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def _between(before: fx.Node, after: fx.Node, last: fx.Node, missing: fx.Node) -> tuple[fx.Node, ModuleCall]:
    """Where an op is missing between two others: in a module around one of them, if the target has it so."""
    pairs = zip(_calls(before), _calls(after), strict=False)
    shared = sum((first.module, first.number) == (second.module, second.number) for first, second in pairs)
    earlier = _stack(last)
    later = _stack(min(consumers(missing), default=missing.graph.output_node()))
    holder = next(path for path in reversed(_stack(missing)) if path in earlier or path in later or not path)
    for node, inside, outside in ((before, earlier, later), (after, later, earlier)):
        if holder in inside and holder not in outside and is_op(node):
            calls, up = _calls(node), len(inside) - 1 - inside.index(holder)
            return node, calls[min(max(len(calls) - 1 - up, shared), len(calls) - 1)]
    node = after if is_op(after) else before
    return node, _calls(node)[max(shared, 1) - 1]


def _stack(node: fx.Node) -> list[str]:
    """The paths of the target's modules that run an op, outermost first."""
    return list(dict.fromkeys(["", *(path for path, _ in node.meta.get("nn_module_stack", {}).values())]))


def _counterpart(module: str, other: fx.Node) -> str:
    """The module of the target's op, or the one around it that has the candidate's name."""
    return module if module and module in _paths(info(other).module) else info(other).module
