"""The diagnosis of a target whose decoding was judged."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from numerics.comparison.calls import Calls
from numerics.comparison.checker import Checker, RunnerResult, check_calls
from numerics.comparison.decoding.check import CheckedReply, Decoding
from numerics.comparison.reference import NoReferenceError
from numerics.comparison.samples import Samples
from numerics.diagnosis.deploy.deploying import token_drift
from numerics.diagnosis.on_graph import Listener
from numerics.diagnosis.records import Culprit, Diagnosis, Drift, Progression
from numerics.diagnosis.search.fixes import policy_of
from numerics.reference.judge.records import FAIL, PASS, PRECISION

_NOT_IN_ONE_PASS = (
    "the forward pass has no such fault. Look at the cache, and at what only a step of decoding runs, such "
    "as the code for its positions and its mask."
)
_ONLY_ALONE = (
    "the arithmetic is sound, and the whole reply is inside the gate. Only single steps miss it, so use a "
    "wider dtype, or widen the gate in a policy."
)
_Search = Callable[[RunnerResult], Diagnosis]


def diagnose_decoding(blank: Diagnosis, judged: RunnerResult, search: _Search, tell: Listener) -> Diagnosis:
    """A fault that one pass shows is left to `search`. Any other is one of the cache."""
    checked = judged.reply
    assert checked
    if blank.verdict != FAIL:
        return search(judged)
    tell(blank)
    found = None
    if judged.checked.result.verdict == FAIL or not checked.decoded.reason:
        found = _with_steps(search(judged), judged)
    if found is None or (found.fix and found.fix.after.decoding and found.fix.after.verdict == FAIL):
        found = _with_the_reply(judged, search) or found
    note = _ONLY_ALONE if checked.decoded.blame == PRECISION else _NOT_IN_ONE_PASS
    found = found or _with_steps(replace(blank, culprits=_culprits(checked)), judged).noting(note)
    return replace(found, results=blank.results)


def _with_the_reply(judged: RunnerResult, search: _Search) -> Diagnosis | None:
    """The diagnosis with the prompt and the reply as one more sample. None if that call does not fail."""
    assert judged.reply
    assert judged.reply.reply
    calls, whole = judged.calls, judged.reply.reply.reference.source.target
    if judged.runner.is_black_box or whole.model is not calls.target.model:
        return None
    given = itertools.chain(calls.samples or [calls.target.sample], [whole.sample])
    with contextlib.suppress(NoReferenceError), Samples(given, by_shape=not calls.samples) as samples:
        again = check_calls(Calls(calls.target, samples, calls.request), judged.runner, judged.result.case)
        if again.result.samples[-1].verdict == FAIL:
            return _with_steps(search(again), judged)
    return None


def _with_steps(found: Diagnosis, judged: RunnerResult) -> Diagnosis:
    """With the error at each step. A policy stays verified only if decoding passes under it."""
    before, after = _drift(judged.reply), None
    if (fix := found.fix) and fix.verified and fix.policy:
        fixed = _with_policy(judged, fix.policy)
        fix = replace(fix, verified=fixed.result.verdict == PASS, after=replace(fixed.result, applied=()))
        found, after = replace(found, fix=fix), _drift(fixed.reply)
    return replace(found, progression=Progression("generated token", before, after) if before else None)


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
    file, line = _definition(inspect.unwrap(type(module).forward))
    evidence = f"{entry}, which is off by {entry.relative_l2:.3g} in relative L2 after the last step"
    return (Culprit("cache", name, file, line, "first_divergence", False, evidence, f"cache[{entry.layer}]"),)


def _definition(function: Any) -> tuple[str | None, int | None]:
    """The file and the line of its `def`, below any decorators."""
    with contextlib.suppress(OSError, TypeError, StopIteration):
        lines, first = inspect.getsourcelines(function)
        numbered = enumerate(map(str.lstrip, lines), first)
        return inspect.getfile(function), next(number for number, text in numbered if text.startswith("def "))
    return None, None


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
