"""The diagnosis of a target whose decoding was judged."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from numerics.comparison.calls import Calls
from numerics.comparison.checker import Checker, RunnerResult, check_calls
from numerics.comparison.decoding.check import CheckedReply, Decoding
from numerics.comparison.decoding.replies import Reply
from numerics.comparison.reference import NoReferenceError
from numerics.diagnosis.deploy.deploying import token_drift
from numerics.diagnosis.records import Culprit, Diagnosis, Drift, Progression
from numerics.diagnosis.search.fixes import policy_of
from numerics.reference.judge.records import FAIL, PASS


def diagnose_decoding(
    blank: Diagnosis, judged: RunnerResult, diagnose_forward: Callable[[RunnerResult], Diagnosis]
) -> Diagnosis:
    """A fault that one pass shows is searched for there. Any other is one of the cache."""
    checked = judged.reply
    assert checked
    forward = judged if judged.checked.result.verdict == FAIL or not checked.decoded.reason else None
    if forward := forward or _whole_pass(judged, checked.reply):
        found = replace(diagnose_forward(replace(forward, reply=None)), results=blank.results)
    else:
        found = replace(blank, culprits=_culprits(checked)).noting(
            "one pass over the same tokens has no such fault, so it lies in the cache, or in code that only "
            "a decoding step runs, as for its positions or its mask."
        )
    if blank.verdict != FAIL:
        return found
    after = None
    if (fix := found.fix) and fix.verified and fix.policy:
        fixed = _with_policy(judged, fix.policy)
        fix = replace(fix, verified=fixed.result.verdict == PASS, after=replace(fixed.result, applied=()))
        found, after = replace(found, fix=fix), _drift(fixed.reply)
    before = _drift(checked)
    assert before
    return replace(found, progression=Progression("generated token", before, after))


def _whole_pass(judged: RunnerResult, reply: Reply | None) -> RunnerResult | None:
    """The runner's result on the prompt and the reply as one call, if that fails too."""
    assert reply
    target, request = reply.reference.source.target, judged.calls.request
    if judged.runner.is_black_box or target.model is not judged.calls.target.model:
        return None
    with contextlib.suppress(NoReferenceError):
        whole = check_calls(Calls(target, None, request), judged.runner, judged.result.case)
        return whole if whole.checked.result.verdict == FAIL else None
    return None


def _with_policy(judged: RunnerResult, text: str) -> RunnerResult:
    """What `compare` gives under the fix, with its decoding."""
    calls, runner = judged.calls, replace(judged.runner, policy=policy_of(text, judged.runner.policy))
    with Checker(runner, calls, judged.result.case) as checker:
        for number, call in enumerate(calls.own(), start=1):
            checker.add(call, is_last=number == len(calls))
        checker.decode(Decoding(calls))
        return checker.outcome()


def _drift(checked: CheckedReply | None) -> Drift | None:
    if not checked or not checked.reply or checked.logits is None:
        return None
    if checked.logits.shape != (truth := checked.reply.logits()).shape:
        return Drift(tuple(step.relative_l2 for step in checked.decoded.steps))
    return token_drift(checked.logits.unbind(1), truth.unbind(1))


def _culprits(checked: CheckedReply) -> tuple[Culprit, ...]:
    if not (entry := checked.entry) or not checked.reply:
        return ()
    name, module = _owner(checked.reply.reference.source.target.model, entry.layer)
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else (None, None)
    evidence = f"{entry}, which is off by {entry.relative_l2:.3g} in relative L2 after the last step"
    return (Culprit("cache", name, file, line, "first_divergence", False, evidence, f"cache[{entry.layer}]"),)


def _owner(model: Any, layer: int) -> tuple[str, nn.Module]:
    """The module that writes a layer's cache: the first with that number that has no such module inside."""
    numbered = {
        name: module
        for name, module in model.named_modules()
        if getattr(module, "layer_idx", None) == layer and "encoder" not in name.split(".")
    }
    inmost = (name for name in numbered if not any(other.startswith(f"{name}.") for other in numbered))
    name = next(inmost, "")
    return name, numbered.get(name, model)
