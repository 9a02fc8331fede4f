"""What a call claims to do, by the names that `--waive` takes, and the verdict that follows from them."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import replace

from numerics.model.program.outputs import dotted, is_gradient, is_returned, label_of
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, Result, Unchecked

PRECISION_CLAIM, OPS_CLAIM, PATH_CLAIM, GRADIENTS_CLAIM = "precision", "ops", "path", "gradients"


def output_claim(name: str) -> str:
    """Such as `output:logits`, `output:0`, `write:cache` or `gradient:head.weight`."""
    if is_returned(name):
        return f"output:{dotted(name.removeprefix('output')) or 0}"
    if is_gradient(name):
        return f"gradient:{dotted(label_of(label_of(name)))}"
    return f"write:{dotted(label_of(name))}"


def input_claim(name: str) -> str:
    """That this input moves the outputs as it moves the truth."""
    return f"input:{dotted(name)}"


def is_waived(item: str, waivers: Iterable[str]) -> bool:
    return any(item == waiver or fnmatch.fnmatchcase(item, waiver) for waiver in waivers)


def failing(result: Result, reason: str, blame: str | None) -> Result:
    """The result with one more failure. An earlier one keeps its reason and its blame."""
    return result if result.verdict == FAIL else replace(result, verdict=FAIL, reason=reason, blame=blame)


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
