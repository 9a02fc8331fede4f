"""The tokens and logits of a program's own decoding, which no single recorded call shows."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from numerics.model.decoding.prompts import CACHE_NAMES
from numerics.model.decoding.steps import cache_in, tensors_of

_MOST_REPLIES = 4
_MOST_STEPS, _MOST_BYTES = 1024, 1 << 27
"""Of one reply's logits."""


@dataclass(frozen=True, eq=False)
class Transcript:
    """One reply: a call on any number of tokens, and the calls on one token each that follow it."""

    start: int
    """The module's step at which it began."""
    inputs: dict[str, Any]
    """Of the call that first filled the cache, without that."""
    ids: Tensor
    """All that the cache has been fed, by row."""
    mask: Tensor
    logits: tuple[Tensor, ...]
    """The last position's at each step."""
    device: str

    def of_rows(self, rows: Tensor) -> "Transcript":
        logits = tuple(step[rows] for step in self.logits)
        return replace(self, ids=self.ids[rows], mask=self.mask[rows], logits=logits)


@dataclass(eq=False)
class Transcriber:
    """Follows one cache from call to call, and keeps the first reply, the last and the longest."""

    ids_name: str
    replies: dict[int, Transcript] = field(default_factory=dict)
    """By the step at which each began."""
    lost_at: int | None = None
    """The first step whose cache could not be traced back to a prompt."""
    _latest: Transcript | None = None
    _cache: Any = None
    _marks: Tensor = field(default_factory=lambda: torch.empty(0))

    def call(self, step: int, inputs: Mapping[str, Any], make: Callable[[], Any]) -> Any:
        """Make a call of the module. `inputs` are copies of its arguments, but for the cache."""
        transcript = self._before(step, inputs)
        self._after(transcript, inputs, result := make())
        return result

    def finish(self) -> None:
        self._latest = self._cache = None

    def _before(self, step: int, inputs: Mapping[str, Any]) -> Transcript | None:
        """The transcript with this call's tokens."""
        cache, ids, past = cache_in(inputs), inputs.get(self.ids_name), self._latest
        length = _length(cache, past.ids.shape[1] if past and cache is self._cache else None)
        if isinstance(ids, Tensor) and ids.ndim == 2:
            device, ids, mask = ids.device.type, ids.cpu(), self.mask(inputs, ids, length or 0)
            if length == 0:
                rest = {name: value for name, value in inputs.items() if name not in CACHE_NAMES}
                return Transcript(step, rest, ids, mask, (), device)
            if past and length and cache is self._cache and length <= past.ids.shape[1]:
                past = self._reordered(past)
                if len(ids) == len(past.ids) and mask[:, -1].all():
                    if ids.shape[1] > 1 or length < past.ids.shape[1]:
                        past = replace(past, start=step, logits=())  # A further turn, or a draft taken back.
                    ids, mask = (
                        torch.cat([old[:, :length], new], 1)
                        for old, new in ((past.ids, ids), (past.mask, mask))
                    )
                    return replace(past, ids=ids, mask=mask)
        if length != 0 and self.lost_at is None:
            self.lost_at = step
        return None

    def _after(self, transcript: Transcript | None, inputs: Mapping[str, Any], result: Any) -> None:
        logits = result.get("logits") if isinstance(result, Mapping) else None
        if not (transcript and isinstance(logits, Tensor) and logits.ndim == 3):
            return
        self._cache = next((one for one in map(cache_in, (result, inputs)) if one is not None), None)
        self._marks, last, count = _marks(self._cache), logits[:, -1].detach(), len(transcript.logits)
        if count >= _MOST_STEPS or count * last.nbytes > _MOST_BYTES:  # The rest is a reply of its own.
            transcript = replace(transcript, start=transcript.start + count, logits=())
        self._latest = latest = replace(transcript, logits=(*transcript.logits, last.to("cpu", copy=True)))
        if latest.ids.shape[1] > inputs[self.ids_name].shape[1]:  # It has read the cache.
            self.replies[latest.start] = latest
        if len(self.replies) > _MOST_REPLIES:
            between = list(self.replies.values())[1:-1]
            del self.replies[min(between, key=lambda reply: len(reply.logits)).start]

    def mask(self, inputs: Mapping[str, Any], ids: Tensor, length: int) -> Tensor:
        """Of the new tokens. Beside a cache of fixed length, only the positions show a prompt's padding."""
        mask, positions, count = inputs.get("attention_mask"), inputs.get("position_ids"), ids.shape[1]
        if self.ids_name == "input_ids" and isinstance(mask, Tensor) and mask.ndim == 2:
            if mask.shape[0] == len(ids) and mask.shape[1] >= length + count:
                return mask[:, length : length + count].long().cpu()
        elif (
            mask is not None and not length and isinstance(positions, Tensor) and positions.shape == ids.shape
        ):
            return (torch.arange(count - 1, -1, -1) <= positions[:, -1:].cpu()).long()
        return torch.ones(ids.shape, dtype=torch.long)

    def _reordered(self, past: Transcript) -> Transcript:
        """With the rows that the cache now has, as after a step of beam search."""
        marks = _marks(self._cache)
        if torch.equal(marks, self._marks) or len(self._marks) != len(past.ids) or not len(marks):
            return past
        rows = (marks[:, None] - self._marks).abs().argmin(1)
        return past.of_rows(rows) if torch.allclose(marks, self._marks[rows], rtol=1e-6, atol=0) else past


def is_filled_cache(value: Any) -> bool:
    """Whether it is a cache of transformers that has taken tokens."""
    return hasattr(type(value), "get_seq_length") and _length(value, None) != 0


def _length(cache: Any, assumed: int | None) -> int | None:
    """How many tokens the cache has taken. A recurrent one does not say."""
    if cache is None:
        return 0
    with contextlib.suppress(AttributeError, ValueError, StopIteration):
        if length := int(cache.get_seq_length()):
            return length
    return assumed if any(tensor.float().any() for tensor in tensors_of(cache).values()) else 0


def _marks(cache: Any) -> Tensor:
    """A number for each row, by which it is known again."""
    tensors = [tensor.detach() for tensor in tensors_of(cache).values() if tensor.ndim > 1]
    sums = [
        one.flatten(1).float().sum(1).cpu().double() for one in tensors if len(one) == len(tensors[0]) > 1
    ]
    return torch.stack(sums).sum(0) if sums else torch.empty(0)
