"""The error after each turn of a loop that the graph holds unrolled, as in denoising or decoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, fx

from numerics.comparison.reference import Reference
from numerics.diagnosis.locate.suspects import computes
from numerics.diagnosis.records import Drift, Progression, TokenChange
from numerics.diagnosis.search.plans import FixRule
from numerics.model.program.nodes import float_dtypes, info, is_op, op_of
from numerics.model.program.program import Program
from numerics.policy.ops import family
from numerics.reference.judge.measure import measure
from numerics.reference.truth import WideInterpreter
from numerics.runners.runner import Runner
from numerics.runners.sessions.observations import observe

_FEWEST_TURNS = 3
_SHARE = 0.6
"""Of a graph's ops, this many must come round on every turn."""


@dataclass(frozen=True)
class _Loop:
    """The ops by which each turn is told, as any capture names them."""

    ends: Sequence[FixRule]
    choices: Sequence[FixRule]
    """Those that pick a token, if any do."""


def loop_progression(reference: Reference, runner: Runner, fixed: Runner | None) -> Progression | None:
    """Raises `ObservationError` where the backend cannot show its values."""
    original = reference.source.original
    if not (loop := _loop_of(original)):
        return None
    wanted, tensors = _nodes(original, loop), reference.sample.tensors
    steps = WideInterpreter(original).steps(original, tensors)
    truth = {wanted[node]: values[node] for node, values in steps if node in wanted}

    def drift(on: Runner) -> Drift | None:
        expectation = reference.prepared_for(on).expectation
        nodes = _nodes(expectation.program, loop)
        seen = {
            nodes[e.node]: e.results[0]
            for e in observe(expectation.program, expectation.sample, on, only=nodes)
        }
        if any(
            not isinstance(seen.get(at), Tensor) or seen[at].shape != value.shape
            for at, value in truth.items()
        ):
            return None
        changes = (_change(step, seen[at], truth[at]) for step, at in enumerate(loop.choices))
        errors = tuple(measure(seen[at], truth[at]).relative_l2 for at in loop.ends)
        return Drift(errors, next(filter(None, changes), None), bool(loop.choices))

    before = drift(runner)
    return Progression("step of the loop", before, drift(fixed) if fixed else None) if before else None


def _loop_of(program: Program) -> _Loop | None:
    """A loop runs the same lines of the same modules again. Blocks with weights of their own are none."""
    sites: dict[object, list[fx.Node]] = {}
    for node in filter(computes, program.nodes):
        sites.setdefault((info(node).module, info(node).file, info(node).line, op_of(node)), []).append(node)
    total = sum(map(len, sites.values()))
    counts = sorted({len(site) for site in sites.values()}, reverse=True)
    covered = (n for n in counts if sum(len(e) for e in sites.values() if len(e) % n == 0) >= _SHARE * total)
    most = next(covered, 0)
    turning = [site for site in sites.values() if math.gcd(len(site), most) >= _FEWEST_TURNS] if most else []
    floats = [group for group in turning if float_dtypes(group[0]) and not info(group[0]).several]
    if program.file or not floats:
        return None
    turns, last = math.gcd(*map(len, turning)), max(floats, key=lambda group: group[-1])
    turns = turns if turns >= _FEWEST_TURNS else math.gcd(len(last), most)
    picks = [group for group in turning if family(op_of(group[0])) == "argmax" and len(group) == turns]
    every = len(last) // turns
    ends = [FixRule.of(other, "") for other in last[every - 1 :: every]]
    return _Loop(
        ends, [FixRule.of(other, "") for other in max(picks, key=lambda group: group[-1], default=())]
    )


def _nodes(program: Program, loop: _Loop) -> dict[fx.Node, FixRule]:
    wanted = {*loop.ends, *loop.choices}
    return {node: at for node in filter(is_op, program.nodes) if (at := FixRule.of(node, "")) in wanted}


def _change(step: int, actual: Tensor, expected: Tensor) -> TokenChange | None:
    """The newest token of each row, where a turn picks one for every position."""
    actual, expected = (
        tensor.reshape(len(tensor) if tensor.dim() else 1, -1)[:, -1] for tensor in (actual, expected)
    )
    rows = (actual != expected).nonzero()
    return TokenChange(step, row := int(rows[0]), int(actual[row]), int(expected[row])) if len(rows) else None
