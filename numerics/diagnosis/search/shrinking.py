"""From a plan that passes to the smallest one that has headroom."""

import itertools
from collections.abc import Sequence
from typing import Any

from numerics._support.halving import halves, holdouts
from numerics.diagnosis.search.plans import Mend, Plan
from numerics.diagnosis.search.structures import Structures
from numerics.diagnosis.search.trials import Trials

ROOMY = 0.5
"""An error within this share of the gate leaves room for other inputs."""
_NO_WORSE = 1.25
_SHORTEST_RUN = 4
"""Halving a shorter run of mends saves no trials over dropping them one by one."""


def smallest(
    plan: Plan, trials: Trials, structures: Structures, evident: Plan, wrong: Plan
) -> tuple[Plan, bool]:
    """Drop whole structures, then their members, while the plan passes. Says whether it got to the end.

    A structure stays whole once its fault proves widespread. The `evident` mends count as proof.
    Those of `wrong` kernels are each tried without once, since a smaller plan cannot make one right.
    """
    kept, allowed = plan, True
    settled: set[Mend] = set()
    limit = max(ROOMY * trials.gate, _NO_WORSE * trials(plan).error)

    def drops(run: Sequence[Mend]) -> bool:
        nonlocal kept, allowed
        if (rest := kept.difference(run)) and settled.isdisjoint(run):
            allowed = allowed and trials.may_try(rest)
            if allowed and (outcome := trials(rest)).passed and outcome.error <= limit:
                kept = rest
            elif allowed and len(run) == 1:
                settled.update(wrong.intersection(run))
        return kept is rest or not allowed

    # Each set of modules costs a capture, so they go first, and later trials reuse the captures.
    for unit in structures.units(each for each in plan if not each.op):
        drops(unit)
    units = structures.units(each for each in plan if each.op)
    list(holdouts(units, lambda group: drops([*itertools.chain(*group)]), _runs))
    whole: list[list[Mend]] = []
    for unit in (each for each in structures.units(kept) if len(each) > 1):
        needed = evident.intersection(unit)
        if not structures.is_widespread(needed):
            needed = Plan()
            for mend in holdouts(unit, drops, _runs):
                if structures.is_widespread(needed := needed | {mend}):
                    break
        whole += [[each for each in unit if each in kept]] if structures.is_widespread(needed) else []
    before = None
    while before != kept:  # Dropping one mend may make an earlier one needless.
        before = kept
        singles = itertools.chain(*structures.units(kept.difference(*whole)))
        for run in [*([each] for each in singles), *whole]:
            if kept.issuperset(run):
                drops(run)
    return kept, allowed


def _runs(run: Sequence[Any]) -> Sequence[Sequence[Any]]:
    return halves(run) if len(run) >= 2 * _SHORTEST_RUN else [[each] for each in run]
