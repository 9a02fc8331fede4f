"""From a plan that passes to the smallest one that has headroom."""

import itertools
from collections.abc import Sequence
from typing import Any

from numerics._support.halving import failing_items, halves
from numerics.diagnosis.search.minimise import Minimiser
from numerics.diagnosis.search.op_knobs import OpKnobs
from numerics.diagnosis.search.plans import FixRule, Plan
from numerics.diagnosis.search.structures import Structures

ROOMY = 0.5
"""An error within this share of the gate leaves room for other inputs."""
_NO_WORSE = 1.25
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
    units = structures.units(rule for rule in plan if rule.op)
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


def _runs(run: Sequence[Any]) -> Sequence[Sequence[Any]]:
    return halves(run) if len(run) >= 2 * _SHORTEST_RUN else [[value] for value in run]
