"""From a plan that passes to the smallest one that has headroom."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numerics._support.halving import failing_items, halves
from numerics._support.tensors import tensors_in
from numerics.diagnosis.locate.suspects import computes, origins
from numerics.diagnosis.names import pattern
from numerics.diagnosis.search.minimise import Minimiser
from numerics.diagnosis.search.op_knobs import OpKnobs
from numerics.diagnosis.search.plans import FixRule, Plan
from numerics.diagnosis.search.structures import Structures
from numerics.model.program.program import Program

ROOMY = 0.5
"""An error within this share of the gate leaves room for other inputs."""
_NO_WORSE = 1.25
_MANY, _LIGHT = 128, 0.05
"""A plan of more structures is first shrunk by modules, down to those with this share of its weights."""
_SHORTEST_RUN = 4
"""Halving a shorter run of mends saves no trials over dropping them one by one."""


def smallest(
    plan: Plan, knobs: OpKnobs, structures: Structures, evident: Plan, wrong: Plan
) -> tuple[Plan, bool]:
    """Drop whole structures, then their members, while the plan passes. Says whether it is minimal.

    A structure stays whole once its fault proves widespread. The `evident` rules count as proof.
    Those of `wrong` kernels are each tried without once, since a smaller plan cannot make one right.
    """
    minimiser = Minimiser(knobs, plan, max(ROOMY * knobs.gate, _NO_WORSE * knobs(plan).error))
    settled: set[FixRule] = set()

    def drops(rules: Sequence[FixRule]) -> bool:
        dropped = settled.isdisjoint(rules) and minimiser.drop(rules)
        settled.update(wrong.intersection(rules) if not dropped and len(rules) == 1 else ())
        return dropped or not minimiser.finished

    # Each set of modules costs a capture, so they go first, and later trials reuse the captures.
    for unit in structures.units(rule for rule in plan if not rule.op):
        drops(unit)
    if len(structures.units(plan)) > _MANY:
        _drop_heavy_modules([rule for rule in plan if rule.op], knobs.unmended.program, drops)
    units = structures.units(rule for rule in plan if rule.op and rule in minimiser.kept)
    list(failing_items(units, lambda group: drops([*itertools.chain(*group)]), _runs))
    whole: list[list[FixRule]] = []
    for unit in (unit for unit in structures.units(minimiser.kept) if len(unit) > 1):
        needed = evident.intersection(unit)
        if not structures.is_widespread(needed):
            needed = Plan()
            for rule in failing_items(unit, drops, _runs):
                if structures.is_widespread(needed := needed | {rule}):
                    break
        if structures.is_widespread(needed):
            whole.append([rule for rule in unit if rule in minimiser.kept])
    before = None
    while before != minimiser.kept:  # Dropping one rule may make an earlier one needless.
        before = minimiser.kept
        singles = itertools.chain(*structures.units(before.difference(*whole)))
        for rules in [*([rule] for rule in singles), *whole]:
            if minimiser.kept.issuperset(rules):
                drops(rules)
    return minimiser.kept, minimiser.is_minimal


def _drop_heavy_modules(
    rules: list[FixRule], program: Program, drops: Callable[[Sequence[FixRule]], bool]
) -> None:
    """Try without each outer module, and then inside those that must stay, always the most weights first.

    Halving along the graph would spend all its trials inside the first module that is needed.
    """
    sizes = Counter[FixRule]()
    for node in filter(computes, program.nodes):
        read = [program.weights[str(own.target)] for own in origins(node) if own.op == "get_attr"]
        sizes[FixRule.of(node, "")] += sum(weight.numel() for weight in tensors_in(read))

    def weight(group: Sequence[FixRule]) -> int:
        return sum(sizes[replace(rule, action="")] for rule in group)

    pending, least = [(sorted(rules), 0)], _LIGHT * weight(rules)
    while pending:
        pending.sort(key=lambda entry: weight(entry[0]))
        group, depth = pending.pop()
        if depth and (drops(group) or weight(group) <= least):
            continue
        deepest, parts = max(rule.module.count(".") for rule in group), dict[str, list[FixRule]]()
        while len(parts) < 2 and depth <= deepest:
            depth, parts = depth + 1, {}
            for rule in group:
                parts.setdefault(".".join(pattern(rule.module).split(".")[:depth]), []).append(rule)
        pending += [(part, depth) for part in parts.values()] if len(parts) > 1 else []


def _runs(run: Sequence[Any]) -> Sequence[Sequence[Any]]:
    return halves(run) if len(run) >= 2 * _SHORTEST_RUN else [[value] for value in run]
