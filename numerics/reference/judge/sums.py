"""Saying when a run owes its tolerance to sums in 16 bits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numerics.model.runs import Run
from numerics.reference.expectation import Expectation
from numerics.reference.judge.faithfulness import own_checks
from numerics.reference.judge.outputs import checks_for
from numerics.reference.judge.records import OutputResult


def narrow_sums_note(
    expectation: Expectation, run: Run, outputs: Sequence[OutputResult], values: Mapping[str, Any]
) -> tuple[str, ...]:
    """A note if the run is known to use the sums that the policy allows it, or conforms only by them."""
    if (tolerance := expectation.blocked_tolerance) is None:
        return ()
    wide, rule = replace(expectation, narrow_sums=False), tolerance.accumulate

    def needs_them(name: str) -> bool:
        checks = own_checks(name, wide) if wide.graph else checks_for(name, wide)
        return not checks.conformance(values[name], adequate=False)[0].holds

    if run.narrow_sums:
        seen = f"it used {rule.value} sums in its products"
    elif any(output.conformant and needs_them(output.name) for output in outputs):
        seen = f"its error shows that it used {rule.value} sums in its products, or lost as much elsewhere"
    else:
        return ()
    return (f"{seen}. {rule.origin} allows such sums, and the policy strict does not",)
