"""The steps of decoding on the terminal."""

import math

from rich.text import Text

from numerics._support.errors import counted
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, Result
from numerics.reporting.text import field, number


def decoding_lines(result: Result) -> list[Text]:
    if not (steps := result.decoding):
        return []
    verdicts, errors = [step.verdict for step in steps], [step.relative_l2 for step in steps]
    words = {FAIL: "fail", INCONCLUSIVE: "are inconclusive"}
    counts = [f"{verdicts.count(verdict)} {word}" for verdict, word in words.items() if verdict in verdicts]
    worst = max(range(len(steps)), key=lambda at: math.inf if math.isnan(errors[at]) else errors[at])
    changed = sum(step.token != step.expected_token for step in steps)
    text = (
        f"of {counted(len(steps), 'step')} with the cache, {' and '.join(counts) or 'all pass'}; "
        f"relative L2 up to {number(errors[worst])}, at step {worst}; "
        + (f"the token differs at {counted(changed, 'step')}" if changed else "no token differs")
    )
    return [field("decoding", text)]
