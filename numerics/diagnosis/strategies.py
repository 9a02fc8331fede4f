"""The ways to go on from a failure, in the order in which they are tried."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from numerics._support.errors import TargetError
from numerics.comparison.calls import Calls
from numerics.comparison.check import CheckedCall, check_reference
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.targets import is_onnx
from numerics.diagnosis.decoding import diagnose_decoding
from numerics.diagnosis.locate.backward import diagnose_backward
from numerics.diagnosis.locate.black_box import diagnose_black_box
from numerics.diagnosis.locate.culprits import culprit
from numerics.diagnosis.locate.parting.differences import NAN
from numerics.diagnosis.locate.parting.eager import Pair, paired
from numerics.diagnosis.locate.suspects import Suspect
from numerics.diagnosis.on_graph import Listener, diagnose_after_earlier_calls, diagnose_graph
from numerics.diagnosis.quantised.diagnose import diagnose_quantised, diagnose_undeclared, is_quantised
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Budget, Limits
from numerics.diagnosis.search.ort_settings import with_avoiding_settings
from numerics.diagnosis.search.own_compile import CompileKnobs, diagnose_compile
from numerics.model.program.nodes import info
from numerics.model.program.outputs import is_gradient
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target
from numerics.reference.judge.records import EXPORT, FAIL, INCONCLUSIVE
from numerics.reference.wide_weights import keeping_wide_weights
from numerics.runners.backends.base import CallableBackend
from numerics.runners.backends.cpu import Cpu
from numerics.runners.backends.cuda import Cuda
from numerics.runners.runner import Runner


@dataclass(frozen=True)
class Failure:
    """A failing result, with all that its diagnosis may use."""

    judged: RunnerResult
    verify: Verifier
    limits: Limits
    repro: Path | None = None
    fix: Path | None = None
    tell: Listener = lambda _: None

    @cached_property
    def blank(self) -> Diagnosis:
        result, runner = self.judged.result, self.judged.runner
        return Diagnosis(result.case, runner.policy.name, runner.seed, result.verdict, (result,))

    @cached_property
    def reference(self) -> Reference:
        """That of the worst call, on a graph that was captured for it alone."""
        reference, calls = self.judged.call.checked_reference(), self.verify.calls
        if (reference is not calls.first or reference.serves) and not reference.source.is_saved_graph:
            with contextlib.suppress(NoReferenceError):
                return Reference.open(reference.source.target, calls.request, reference.source.eager)
        return reference

    def budget(self) -> Budget:
        return self.limits.budget(self.verify.calls.first.source.narrowed)

    def on_graph(self, runner: Runner, checked: CheckedCall | None = None) -> Diagnosis | None:
        """The diagnosis of the captured graph on this runner. None if that does not fail."""
        checked = checked or check_reference(self.reference, runner, self.blank.case)
        if checked.result.verdict != FAIL:
            return None
        return diagnose_graph(
            self.blank, self.reference, runner, checked, self.verify, self.limits, self.repro, self.tell
        )


def diagnose_result(failure: Failure) -> Diagnosis:
    """Go on from what `compare` found on the worst call, in the first way that applies."""
    judged, tell = failure.judged, failure.tell
    if judged.reply and judged.reply.reply:
        return diagnose_decoding(failure.blank, judged, functools.partial(_of_one_pass, failure), tell)
    if notes := _nothing_to_look_at(judged):
        return failure.blank.noting(*notes)
    if judged.result.verdict != FAIL:
        return replace(failure.blank, culprits=_of_a_lost_truth(judged))
    tell(failure.blank)

    def located(found: Diagnosis) -> Diagnosis:
        return replace(found, culprits=tuple(_located(one, judged.calls.target) for one in found.culprits))

    verify = replace(failure.verify, diagnosed=judged.call.index or 0)
    failure = replace(failure, verify=verify, tell=lambda so_far: tell(located(so_far)))
    with keeping_wide_weights() if failure.limits.memory >= Limits.memory else contextlib.nullcontext():
        found = next(filter(None, (strategy(failure) for strategy in STRATEGIES)))
    if found.fix and 0 in (found.fix.after.details.get(key) for key in ("graphs", "compiled_ops")):
        found = found.noting(
            "the fix leaves nothing compiled: with it, the whole model runs in eager PyTorch."
        )
    return located(with_avoiding_settings(found, judged, verify, failure.budget()))


def _of_one_pass(failure: Failure, judged: RunnerResult) -> Diagnosis:
    verify = replace(failure.verify, calls=judged.calls)
    return diagnose_result(replace(failure, judged=replace(judged, reply=None), verify=verify))


def _of_a_lost_truth(judged: RunnerResult) -> tuple[Culprit, ...]:
    """The op that makes NaN or inf in the model itself, where that is why nothing could be checked."""
    reference = judged.call.reference
    if judged.result.verdict != INCONCLUSIVE or not isinstance(reference, Reference):
        return ()
    birth = reference.truth.first_nan
    if not birth or not any(expected.lost for expected in reference.truth.outputs.values()):
        return ()
    evidence = f"it gives {birth.what} even in float64, from inputs that have none. No dtype mends that"
    found = culprit(Suspect(birth.node, "nan_in_the_model", evidence, math.inf), confirmed=False)
    at = info(birth.node).onnx
    return (_located(replace(found, node=at.name, op_type=at.op_type) if at else found, judged.calls.target),)


def _of_the_export(failure: Failure) -> Diagnosis | None:
    if failure.judged.result.blame != EXPORT:
        return None
    from numerics.diagnosis.onnx.export_fault import diagnose_export

    return diagnose_export(failure.blank, failure.judged, failure.limits)


def _of_the_quantiser(failure: Failure) -> Diagnosis | None:
    if not is_quantised(failure.judged):
        return None
    path = failure.fix if is_onnx(failure.fix) else None
    found = diagnose_quantised(failure.blank, failure.judged, failure.verify, failure.budget(), path)
    found = _beside_quantisation(failure, found)
    return replace(found, no_repro="none is cut from a quantised model" if failure.repro else None)


def _beside_quantisation(failure: Failure, found: Diagnosis) -> Diagnosis:
    """Where leaving ops in float mends nothing, a quantised callable is followed as any other is."""
    if found.fix or found.avoided_by or any(one.confirmed for one in found.culprits):
        return found
    pair = paired(failure.judged, failure.reference)
    parted = pair.diagnose(failure.blank, failure.limits) if isinstance(pair, Pair) else None
    if not parted or (found.culprits and not parted.culprits[0].confirmed):
        return found
    return parted if parted.culprits[0].cause == NAN else replace(parted, notes=found.notes)


def _of_the_forward(failure: Failure) -> Diagnosis | None:
    """A forward that fails without its backward spoils every gradient, and is mended first."""
    calls = failure.verify.calls
    failed = [output.name for output in failure.judged.result.outputs if output.verdict == FAIL]
    if not calls.target.gradients or (failed and all(map(is_gradient, failed))):
        return None
    with contextlib.suppress(NoReferenceError, TargetError):  # A forward may itself need autograd.
        forward = Calls(replace(calls.target, gradients=None), calls.samples, calls.request)
        verify = replace(failure.verify, calls=forward)
        if (alone := verify.check(failure.judged.runner)).result.verdict == FAIL:
            found = diagnose_result(Failure(alone, verify, failure.limits, failure.repro))
            note = "this is of the forward, which fails too. Once it is mended, check the gradients again."
            return replace(found, results=failure.blank.results, notes=(note, *found.notes))
    return None


def _of_the_backward(failure: Failure) -> Diagnosis | None:
    judged, verify = failure.judged, failure.verify
    if not verify.calls.target.gradients:
        return None
    reference = judged.call.checked_reference()
    return diagnose_backward(failure.blank, judged, reference, verify.calls.request, verify, failure.limits)


def _of_the_graph(failure: Failure) -> Diagnosis | None:
    """For a backend that was given the captured graph."""
    judged = failure.judged
    if judged.is_callable:
        return None
    is_same = failure.reference is judged.call.reference and judged.call.index == 0
    return failure.on_graph(
        judged.runner, judged.checked if is_same else None
    ) or diagnose_after_earlier_calls(
        failure.blank, judged, judged.call.checked_reference(), failure.verify, failure.limits, failure.tell
    )


def _of_the_compile(failure: Failure) -> Diagnosis | None:
    """For `torch.compile`: on the captured graph if that shows the fault and its fix holds, else by lines."""
    judged = failure.judged
    by_graph = None if judged.runner.is_black_box else failure.on_graph(judged.runner)
    if by_graph and by_graph.fix and by_graph.fix.verified:
        return by_graph
    if not (knobs := CompileKnobs.showing(failure.verify.calls, judged, failure.budget())):
        return by_graph
    found = diagnose_compile(failure.blank, judged, knobs, failure.verify)
    return replace(found, repro=by_graph.repro if by_graph else None)


def _uncompiled(failure: Failure) -> Diagnosis | None:
    """For the user's own compile of a model that fails without it too."""
    backend = failure.judged.runner.backend
    if not (isinstance(backend, CallableBackend) and backend.casts):
        return None
    eager = Cuda() if backend.is_on_cuda else Cpu()
    if not (found := failure.on_graph(replace(failure.judged.runner, backend=eager))):
        return None
    note = f"it fails uncompiled as well, so the culprits were found, and the fix checked, on {eager.name}."
    return replace(found, notes=(note, *found.notes))


def _of_an_undeclared_quantiser(failure: Failure) -> Diagnosis | None:
    return diagnose_undeclared(failure.blank, failure.judged, failure.verify, failure.budget())


def _of_a_black_box(failure: Failure) -> Diagnosis:
    return diagnose_black_box(failure.blank, failure.judged, failure.reference, failure.limits)


STRATEGIES: Sequence[Callable[[Failure], Diagnosis | None]] = (
    _of_the_export,
    _of_the_quantiser,
    _of_the_forward,
    _of_the_backward,
    _of_the_graph,
    _of_the_compile,
    _uncompiled,
    _of_an_undeclared_quantiser,
    _of_a_black_box,
)


def _nothing_to_look_at(judged: RunnerResult) -> tuple[str, ...]:
    result, backend = judged.result, judged.runner.backend
    if result.verdict == INCONCLUSIVE and result.ran_dtype not in (None, result.dtype):
        return (
            f"to see the fault, diagnose on a backend that keeps to {result.dtype}: cpu or sim:tensorrt.",
        )
    if result.verdict == FAIL and judged.checked.result.verdict != FAIL and not is_quantised(judged):
        return (
            "every output is within its tolerance, so no op is to blame. Try a wider dtype for the metric.",
        )
    if result.verdict == FAIL and not backend.facts.exposes and not judged.runner.is_black_box:
        return (f"a recording holds only outputs. Diagnose on {backend.name}, or on its simulation.",)
    return ()


def _located(culprit: Culprit, target: Target) -> Culprit:
    """Where only torch's own code calls a module, give the line that makes the model."""
    if culprit.file is not None or target.origin is None or isinstance(target.model, SavedGraph):
        return culprit
    file, line = target.origin
    return replace(culprit, file=file, line=line)
