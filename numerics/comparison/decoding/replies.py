"""The truth's reply to a prompt, and the one pass with no cache that every step is held against."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.errors import TargetError, is_out_of_memory, summarize
from numerics._support.formats.floats import HALVES
from numerics._support.formats.precision import AS_IS, Precision
from numerics._support.time_limits import stage
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.comparison.request import Request
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import OnCpu
from numerics.model.capture.eager import EagerRun
from numerics.model.decoding.prompts import NoDecodingError
from numerics.model.decoding.steps import decode, whole_call
from numerics.model.program.sample import Sample
from numerics.model.program.state import seeded
from numerics.model.target import Target
from numerics.reference.judge.measure import measure


@dataclass(frozen=True, eq=False)
class Reply:
    """A prompt, the truth's tokens, and the truth of the logits that they were picked from."""

    prompt: dict[str, Any]
    tokens: Tensor
    """By row and step."""
    reference: Reference
    """Of one call on the prompt and the tokens."""
    own_fault: bool = False
    """Whether the uncast model's own cache takes it outside float32's gate."""

    def logits_name(self) -> str:
        """Raises `NoDecodingError` unless an output has a row of scores for each step."""
        for name, expected in self.reference.truth.outputs.items():
            shape = expected.value.shape
            if "logits" in name and len(shape) == 3 and shape[1] >= self.tokens.shape[1]:
                return name
        raise NoDecodingError("one pass does not give logits for each token")

    def logits(self) -> Tensor:
        return self.reference.truth.outputs[self.logits_name()].value[:, -self.tokens.shape[1] :]


@contextlib.contextmanager
def running_plainly(eager: EagerRun, seed: int) -> Iterator[None]:
    """Run a copy of the model here. Whatever it raises becomes a `NoReferenceError`."""
    try:
        with (
            stage("decoding"),
            torch.no_grad(),
            seeded(seed),
            OnCpu() if eager.met_cuda else contextlib.nullcontext(),
        ):
            yield
    except Exception as error:
        if isinstance(error, NoDecodingError) or is_out_of_memory(error):
            raise
        raise NoReferenceError("reference", f"the model does not generate: {summarize(error)}") from error


def plain_copier(precision: Precision, eager: EagerRun) -> Copier:
    return Copier(precision, [nn.Parameter] if eager.only_reads else [], deferral="lazy")


def reply_of(target: Target, eager: EagerRun, prompt: dict[str, Any], steps: int, request: Request) -> Reply:
    """A pass with no cache for each token would be too slow. So the model drafts them, in 32 bits or more.

    The truth confirms the draft. Where the cache has led that astray, it is made again without one.
    """
    copier = plain_copier(Precision("float32") if target.dtype() in HALVES else AS_IS, eager)
    model, own = copier.model(target.model), copier.sample(Sample((), prompt)).kwargs

    def drafted(use_cache: bool) -> tuple[Reply, Tensor]:
        request.progress("finding the truth's tokens")
        with running_plainly(eager, request.seed):
            with torch.inference_mode():
                logits = decode(model, model, own, steps, use_cache=use_cache).logits
            call = whole_call(model, own, tokens := logits.argmax(-1))
        floats = {k: v for k, v in prompt.items() if isinstance(v, Tensor) and v.is_floating_point()}
        whole = Sample((), {name: floats.get(name, value) for name, value in call.items()})
        return Reply(prompt, tokens, open_whole(replace(target, sample=whole), request)), logits

    reply, draft = drafted(use_cache=True)
    if (truth := reply.logits()).shape != draft.shape:
        raise NoDecodingError("one pass does not give logits for each token")
    if measure(draft, truth).relative_l2 <= request.policy.tables["gate.float32.relative_l2"].value:
        return reply
    is_astray = not torch.equal(reply.tokens, truth.argmax(-1))
    return replace(drafted(use_cache=False)[0] if is_astray else reply, own_fault=True)


def open_whole(target: Target, request: Request) -> Reference:
    try:
        return Reference.open(replace(target, others=(), gradients=None), request)
    except TargetError as error:
        raise NoReferenceError("reference", f"on the prompt and the reply, {error}") from error
