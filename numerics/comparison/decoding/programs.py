"""A program's own decoding, held against one pass over the same tokens.

Each recorded call is judged on the cache and the position that it was given, so those are trusted there.
"""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import OpError, TargetError, summarize
from numerics._support.formats.precision import AS_IS, Precision
from numerics.comparison.decoding.replies import Reply, open_whole
from numerics.comparison.reference import NoReferenceError
from numerics.comparison.request import Request
from numerics.model.decoding.prompts import NoDecodingError, prompt_of
from numerics.model.decoding.steps import whole_call
from numerics.model.program.sample import Sample
from numerics.model.runs import Run
from numerics.model.target import Target
from numerics.model.watching.components import Component
from numerics.model.watching.transcripts import Transcript
from numerics.reference.judge.decoding import Decoded, judge_steps, undecoded
from numerics.reference.judge.records import PRECISION, RUNTIME

_OF_THE_DECODER = re.compile(r"decoder_\w+|cache_position|logits_to_keep|labels")


def own_decoding(component: Component, request: Request) -> Decoded:
    """That of its worst reply, with the unchecked claims of all. It says nothing of a candidate."""
    if request.tokens == 0 or all(runner.candidate_name for runner in request.runners):
        return Decoded()
    if not (own := component.transcriber):
        reason = "it is no model that generates, so its cache is taken on trust. Call the model with its head"
        return undecoded(reason) if component.reads_a_cache else Decoded()
    found = []
    for transcript in own.replies.values():
        try:
            with request.working():
                found.append(_judged(component, transcript, request))
        except (NoDecodingError, NoReferenceError, OpError, TargetError) as error:
            found.append(undecoded(f"there is no one pass over the program's tokens: {error}"))
    if own.lost_at is not None:
        found.append(undecoded(f"the cache of step {own.lost_at} cannot be traced back to a prompt's tokens"))
    worst = max(found, key=lambda decoded: decoded.severity, default=Decoded())
    return replace(worst, unchecked=tuple(claim for decoded in found for claim in decoded.unchecked))


def for_a_file(component: Component, request: Request) -> tuple[Component, int]:
    """The component as a candidate file can take it, and the steps to decode from its calls.

    A file takes no cache object. So it gets the prompts, and decodes as long a reply as the program did.
    """
    own, has_file = component.transcriber, any(runner.candidate for runner in request.runners)
    if not (own and own.replies and has_file) or component.uncompiled.config.is_encoder_decoder:
        return component, 0
    longest = max(len(reply.logits) for reply in own.replies.values())
    return component.on_its_prompts(), longest if request.tokens is None else request.tokens


def _judged(component: Component, transcript: Transcript, request: Request) -> Decoded:
    logits = torch.stack(transcript.logits[: request.tokens and request.tokens + 1], 1)
    model, count = component.uncompiled, logits.shape[1]
    length = transcript.ids.shape[1] - len(transcript.logits) + 1
    tokens = torch.nn.functional.pad(transcript.ids[:, length:], (0, 1))[:, :count]  # The last is never fed.
    target = Target(model, Sample((), transcript.inputs))
    as_it_ran = replace(request, precision=Precision(None, component.autocast))
    whole = Sample((), _one_pass(target, transcript, length, tokens))
    reply = Reply({}, tokens, open_whole(as_it_ran.made(replace(target, sample=whole)), as_it_ran))
    expectation = reply.reference.prepared(request.policy.as_built(), transcript.device).expectation
    decoded = judge_steps(expectation, reply.logits_name(), logits, Run(()), count)
    if not decoded.reason:
        return decoded
    where = f" in the reply that begins at step {transcript.start}" * bool(transcript.start)
    if decoded.blame == PRECISION and (request.precision != AS_IS or request.policy.has("apply")):
        return undecoded(f"the program's own precision spoils its steps{where}. Run it in float32")
    if decoded.blame == RUNTIME and decoded.first_failure == 0:  # The pass may lack some input of that call.
        return undecoded(f"one pass over the program's tokens does not give its first logits{where}")
    reason = f"as the program ran{where}, {decoded.reason}"
    return replace(decoded, reason=f"{reason}. Look at the cache, positions and mask that its steps get")


def _one_pass(target: Target, transcript: Transcript, length: int, tokens: Tensor) -> dict[str, Any]:
    """The call on the first `length` ids and the tokens."""
    ids, mask, given = transcript.ids[:, :length], transcript.mask[:, :length], transcript.inputs
    if target.model.config.is_encoder_decoder:
        rest = {name: value for name, value in given.items() if not _OF_THE_DECODER.fullmatch(name)}
        return rest | {"decoder_input_ids": torch.cat([ids, tokens[:, :-1]], 1), "use_cache": False}
    sample = Sample((), {**given, "input_ids": ids, "attention_mask": mask})
    prompt = prompt_of(replace(target, sample=sample))
    try:
        return whole_call(target.model, prompt or {}, tokens)
    except (RuntimeError, ValueError, TypeError, IndexError, KeyError) as error:
        raise NoDecodingError(summarize(error)) from error
