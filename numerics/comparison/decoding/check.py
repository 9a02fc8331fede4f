"""`Decoding`: the steps of a comparison's target, checked on each of its runners."""

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from numerics._support.errors import OpError, summarize
from numerics.comparison.calls import Calls
from numerics.comparison.decoding.caches import Entry, entry_of
from numerics.comparison.decoding.inner import inner_decoding
from numerics.comparison.decoding.models import decode_model, is_eager, takes_a_cache
from numerics.comparison.decoding.replies import Reply, reply_of
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.model.decoding.prompts import (
    NoDecodingError,
    generates,
    longest_row,
    prompt_of,
    within_context,
)
from numerics.model.program.sample import Sample
from numerics.model.quantised.records import Audit
from numerics.model.runs import Run, Stopped
from numerics.model.saved_graph import SavedGraph
from numerics.reference.judge.decoding import Decoded, judge_steps, of_the_export, undecoded
from numerics.reference.judge.records import RUNTIME
from numerics.reference.judge.summary import Summary
from numerics.runners.backends.cpu import Cpu
from numerics.runners.runner import Runner
from numerics.runners.sessions.session import ReplayBackend

if TYPE_CHECKING:
    from numerics.onnx.decoders import DecoderFile

DEFAULT_TOKENS = 16


@dataclass(frozen=True, eq=False)
class CheckedReply:
    """The verdict on decoding from one prompt, with what a diagnosis goes on from."""

    decoded: Decoded
    reply: Reply | None = None
    logits: Tensor | None = None
    entry: Entry | None = None


class Decoding:
    """Each reply is made once, when the first runner can use it."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls = calls.taken_by(None)
        self._is_asked = calls.request.tokens is not None
        self._steps = 0 if calls.target.gradients else DEFAULT_TOKENS
        self._steps = self._steps if calls.request.tokens is None else calls.request.tokens
        self._replies: dict[Hashable, Reply | Exception | None] = calls.replies

    def add_to(self, summary: Summary, runner: Runner, forward: Run | Stopped) -> CheckedReply | None:
        """Check a runner, and give its worst reply. `forward` is its own run of a sample."""
        worst = None
        for checked in self._checked(runner, forward):
            reply, logits = checked.reply, checked.logits
            pair = (logits, reply.logits()) if reply and logits is not None else None
            worst = checked if summary.add_decoding(checked.decoded, pair) else worst
        return worst

    def _checked(self, runner: Runner, forward: Run | Stopped) -> Iterator[CheckedReply]:
        """From the first sample, and from the largest."""
        if not self._steps or not isinstance(forward, Run):
            return
        shapes = self._calls.samples.shapes if self._calls.samples else [()]
        largest = max(range(len(shapes)), key=lambda index: sum(map(math.prod, shapes[index])))
        for index in dict.fromkeys([0, largest]):
            try:
                checked = self._check(runner, forward.audit and Audit(forward.audit.format), index)
            except NoDecodingError as error:  # What has no decoding is whole without it.
                checked = CheckedReply(undecoded(str(error), waived=not self._is_asked))
            except NoReferenceError as error:
                checked = CheckedReply(undecoded(str(error)))
            except OpError as error:
                checked = CheckedReply(undecoded(f"the reference failed: {summarize(error)}"))
            if checked:
                yield checked
            elif self._is_asked:
                yield CheckedReply(Decoded(notes=("no tokens were decoded, since the call starts no reply",)))

    def _check(self, runner: Runner, audit: Audit | None, index: int) -> CheckedReply | None:
        model = self._calls.target.model
        file = _decoder_file(runner.candidate or model)
        # A module inside the target can be run by itself only where nothing is built, or changed by name.
        is_plain = is_eager(runner) and not (runner.candidate or runner.policy.has("apply"))
        if not (generates(model) or _decoder_file(model) or is_plain):
            return None
        is_live = not isinstance(runner.backend, ReplayBackend)
        if runner.candidate and not file:
            raise NoDecodingError(f"{runner.candidate_name} is one forward pass, with no past and present")
        if not (is_live and (file or takes_a_cache(runner))):
            raise NoDecodingError(f"{runner.label} builds only the one forward pass")
        if not (reply := self._reply(index, one_row=bool(file and not file.takes_a_padded_batch))):
            return None
        runner.progress(f"{runner.backend.name}: decoding")
        checked = (self._of_file if file else self._of_model)(runner, reply, audit)
        if (count := reply.tokens.shape[1]) < self._steps and self._is_asked:
            note = f"the model has positions for only {count} of the {self._steps} steps"
            return replace(checked, decoded=replace(checked.decoded, notes=(*checked.decoded.notes, note)))
        return checked

    def _reply(self, index: int, one_row: bool) -> Reply | None:
        if (key := (index, one_row)) not in self._replies:
            try:
                self._replies[key] = self._new_reply(index, one_row)
            except (NoDecodingError, NoReferenceError) as error:
                self._replies[key] = error
        if isinstance(reply := self._replies[key], Exception):
            raise reply
        return reply

    def _new_reply(self, index: int, one_row: bool) -> Reply | None:
        calls, eager = self._calls, self._calls.first.source.eager
        assert eager
        sample: Sample = calls.samples[index] if calls.samples and index else calls.target.sample
        target, steps = replace(calls.target, sample=sample), self._steps
        if file := _decoder_file(target.model):
            from numerics.comparison.decoding.files import prompt_of_file, reply_of_file

            return reply_of_file(calls.first, file, prompt_of_file(file, sample), steps, calls.request)
        if not generates(target.model):
            if not (inner := inner_decoding(target, eager, calls.request.seed)):
                return None
            target, steps = inner
        if (prompt := prompt_of(target)) is None:
            return None
        prompt = longest_row(prompt) if one_row else prompt
        prompt, steps = within_context(target.model, prompt, steps, may_exceed=self._is_asked)
        return reply_of(target, eager, prompt, steps, calls.request)

    def _of_model(self, runner: Runner, reply: Reply, audit: Audit | None) -> CheckedReply:
        run = decode_model(runner, self._calls, reply)
        if isinstance(run, Stopped):
            return CheckedReply(undecoded(f"{runner.label} stopped at stage {run.stage}: {run.reason}"))
        assert run.effects
        whole, outputs = reply.reference.prepared_for(runner).expectation, run.effects.outputs
        logits, is_own = outputs["output['logits']"], getattr(runner.backend, "casts", True)
        facts = Run((), is_deployed=not is_own, audit=audit)
        decoded = judge_steps(whole, reply.logits_name(), logits, facts, reply.tokens.shape[1])
        truths = self._calls.first.truth.outputs.values()
        decoded = replace(decoded, stands_alone=not any(truth.value.is_floating_point() for truth in truths))
        entry = None
        if decoded.blame == RUNTIME and not audit:
            entry = entry_of(outputs, reply, whole.program.dtype, decoded.first_failure or 0)
            decoded = replace(decoded, reason=f"{decoded.reason}, and {entry}") if entry else decoded
            decoded = replace(decoded, notes=(*decoded.notes, *_own_faults(reply)))
        return CheckedReply(decoded, reply, logits, entry)

    def _of_file(self, runner: Runner, reply: Reply, audit: Audit | None) -> CheckedReply:
        from numerics.comparison.decoding.files import decode_file

        whole = _in_file(reply.reference, runner).prepared_for(runner).expectation
        program, name = whole.program, reply.logits_name()
        if audit and whole.graph:  # A dynamic quantiser takes other ranges in one pass than in a step.
            whole = whole.graph.model()

        def judged(on: Runner, steps: int | None = None) -> tuple[Decoded, Tensor]:
            logits = decode_file(on, program, reply.prompt, reply.tokens[:, :steps])
            return judge_steps(whole, name, logits, Run((), audit=audit), reply.tokens.shape[1]), logits

        decoded, logits = judged(runner)
        if decoded.blame == RUNTIME and not audit:
            with contextlib.suppress(NoReferenceError):
                own = judged(replace(runner, backend=Cpu()), (decoded.first_failure or 0) + 1)[0]
                decoded = of_the_export(decoded) if own.blame == RUNTIME else decoded
        return CheckedReply(decoded, reply, logits)


def _decoder_file(model: Any) -> "DecoderFile | None":
    if not isinstance(model, SavedGraph):
        return None
    from numerics.onnx.decoders import DecoderFile
    from numerics.onnx.model import OnnxModel

    assert isinstance(model, OnnxModel)
    return DecoderFile.of(model)


def _in_file(reference: Reference, runner: Runner) -> Reference:
    if runner.candidate is None:
        return reference
    from numerics.comparison.onnx_candidate import FileView

    if isinstance(own := FileView(runner.candidate, reference)(reference), NoReferenceError):
        raise own
    return own


def _own_faults(reply: Reply) -> Iterator[str]:
    if reply.own_fault:
        yield (
            "the uncast model's own steps disagree with its one pass too. Either its cache is wrong, or what "
            "it computes for a token depends on the length of the sequence, so that a cache goes stale"
        )
