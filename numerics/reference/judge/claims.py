"""What a call claims to do, by the names that `--waive` takes, and the verdict that follows from them."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import replace

from numerics._support.formats.floats import HALVES, is_wider
from numerics._support.formats.quantised import QUANTISED
from numerics.model.program.outputs import dotted, is_gradient, is_returned, is_weighed, label_of
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, PRECISION, Result, Unchecked

PRECISION_CLAIM, OPS_CLAIM, PATH_CLAIM, GRADIENTS_CLAIM = "precision", "ops", "path", "gradients"
LATER_CALLS_CLAIM, AUTOCAST_CLAIM, EXPLORE_CLAIM = "later-calls", "autocast", "explore"
FINISH_CLAIM = "finish"
"""That the check ran to its end. No waiver covers it."""


def output_claim(name: str) -> str:
    """Such as `output:logits`, `output:0`, `write:cache` or `gradient:head.weight`."""
    if is_returned(name):
        return f"output:{dotted(name.removeprefix('output')) or 0}"
    if is_gradient(name):
        return f"gradient:{dotted(label_of(label_of(name)))}"
    if is_weighed(name):
        return f"decision:{label_of(name).split()[0]}"
    return f"write:{dotted(label_of(name))}"


def input_claim(name: str) -> str:
    """That this input moves the outputs as it moves the truth."""
    return f"input:{dotted(name)}"


def is_waived(item: str, waivers: Iterable[str]) -> bool:
    return item != FINISH_CLAIM and any(
        item == waiver or fnmatch.fnmatchcase(item, waiver) for waiver in waivers
    )


def failing(result: Result, reason: str, blame: str | None) -> Result:
    """The result with one more failure. An earlier one keeps its reason and its blame."""
    return result if result.verdict == FAIL else replace(result, verdict=FAIL, reason=reason, blame=blame)


def with_declared(result: Result, declared: str, held: str, is_quantised: bool) -> Result:
    """Hold the precision that the user declared against the one that a candidate's own graph is in."""
    if declared in QUANTISED:
        reason = f"it holds no quantiser, so nothing shows how it does in {declared}"
        return result if is_quantised else concluded(result, [Unchecked(PRECISION_CLAIM, reason)])
    if is_wider(held, declared) and not is_quantised:
        reason = (
            f"it is in {held}, so nothing shows how it does in {declared}. For that, give it as the target"
        )
        return concluded(result, [Unchecked(PRECISION_CLAIM, reason)])
    if held == declared and not (is_quantised and declared not in HALVES):
        return result
    return failing(result, f"it is in {result.dtype}, and {declared} was asked for", PRECISION)


def concluded(result: Result, unchecked: Iterable[Unchecked] = (), waivers: Sequence[str] = ()) -> Result:
    """The result with these further unchecked claims. It passes only if every one of them is waived."""
    claims: dict[str, Unchecked] = {}
    for claim in (*result.unchecked, *unchecked):
        claims.setdefault(claim.item, replace(claim, waived=claim.waived or is_waived(claim.item, waivers)))
    result = replace(result, unchecked=tuple(claims.values()))
    if result.verdict == FAIL or result.stage != "compare":
        return result
    reason = next((claim.reason for claim in claims.values() if not claim.waived), None)
    return replace(result, verdict=INCONCLUSIVE if reason else PASS, reason=reason)
