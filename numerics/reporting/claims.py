"""A result's unchecked claims, and the flags that waive them."""

import shlex
from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from numerics.reference.judge.claims import FINISH_CLAIM
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, Result
from numerics.reporting.text import field, left_out

_SHOWN = 5


def waive_flags(items: Sequence[str]) -> str:
    """The words to add to a command. Many claims of one kind are waived by a pattern."""
    kinds = Counter(item.partition(":")[0] for item in items)
    names = (f"{kind}:*" if kinds[kind := item.partition(":")[0]] > _SHOWN else item for item in items)
    return " ".join(f"--waive {shlex.quote(name)}" for name in dict.fromkeys(names))


def open_items(result: Result) -> list[str]:
    return (
        [claim.item for claim in result.unchecked if not claim.waived]
        if result.verdict == INCONCLUSIVE and result.stage == "compare"
        else []
    )


def claim_lines(result: Result) -> list[Text]:
    if result.verdict == FAIL or result.stage != "compare":
        return []
    claims = sorted(result.unchecked, key=lambda claim: claim.waived)
    lines = [
        field("waived" if claim.waived else "unchecked", f"{claim.item}: {claim.reason}")
        for claim in claims[:_SHOWN]
    ]
    lines += left_out(len(claims) - _SHOWN, "claims")
    items = open_items(result)
    return [*lines, field("to accept", waive_flags(items))] if items and FINISH_CLAIM not in items else lines
