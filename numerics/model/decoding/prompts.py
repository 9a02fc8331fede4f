"""From one call of a model that generates to the prompt that it decodes from."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from numerics.model.program.sample import Sample
from numerics.model.target import Target

CACHE_NAMES = "cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states"
"""What the argument has been called, by different models and releases of transformers."""
_NOT_OF_A_PROMPT = re.compile(
    r"labels|use_cache|cache_position|logits_to_keep|return_dict|"
    r"output_\w+|(decoder_)?position_ids|decoder_\w*mask"
)


class NoDecodingError(Exception):
    """The call is one forward pass by its nature, so that it makes no claim about decoding."""


@dataclass(frozen=True, eq=False)
class PromptedSample(Sample):
    """A made-up call that brings a better prompt than its own inputs."""

    prompt: Mapping[str, Any] = field(default_factory=dict)


def generates(model: Any) -> bool:
    """Whether it is a transformers model that decodes tokens."""
    generation = sys.modules.get("transformers.generation.utils")
    return bool(generation and isinstance(model, generation.GenerationMixin) and model.can_generate())


def by_name(target: Target) -> dict[str, Any]:
    """The arguments of its call, with the positional ones named too."""
    return dict(zip(target.parameter_names(), target.sample.args, strict=False)) | dict(target.sample.kwargs)


def forward_call(step: Mapping[str, Any]) -> dict[str, Any]:
    """The first step of a causal model as a call with no cache, and with any padding on the right."""
    call = {
        name: value
        for name, value in step.items()
        if value is not None and name not in CACHE_NAMES and not _NOT_OF_A_PROMPT.fullmatch(name)
    }
    if (ids := call.get("input_ids")) is not None:
        order = (call["attention_mask"] == 0).long().argsort(dim=1, stable=True)
        call = {name: one.gather(1, order) if has_tokens(one, ids) else one for name, one in call.items()}
    return call | {"use_cache": False}


def prompt_of(target: Target) -> dict[str, Any] | None:
    """The inputs of `generate`. None if the call is itself a step, with its own cache."""
    sample = target.sample
    given = dict(sample.prompt) if isinstance(sample, PromptedSample) else by_name(target)
    given = {name: value for name, value in given.items() if value is not None}
    if not given.keys().isdisjoint((*CACHE_NAMES, "encoder_outputs")):
        return None
    prompt = {name: value for name, value in given.items() if not _NOT_OF_A_PROMPT.fullmatch(name)}
    if not target.model.config.is_encoder_decoder:
        return padded_on_the_left(prompt)
    if "decoder_input_ids" in prompt:  # It starts a reply of its own.
        prompt["decoder_input_ids"] = prompt["decoder_input_ids"][:, :1]
    return prompt


def padded_on_the_left(prompt: Mapping[str, Any]) -> dict[str, Any]:
    """Each row goes on from its last token, so that must be no padding."""
    ids, mask = prompt.get("input_ids"), prompt.get("attention_mask")
    if ids is None or ids.ndim != 2 or (mask is not None and mask.shape != ids.shape):
        raise NoDecodingError("its sample is no prompt, which is rows of input_ids with a mask of that shape")
    if mask is None:
        return dict(prompt)
    order = mask.bool().long().argsort(dim=1, stable=True)[:, -int(mask.bool().sum(1).max()) :]
    return {
        name: value.gather(1, order) if has_tokens(value, ids) else value for name, value in prompt.items()
    }


def has_tokens(value: Any, ids: Tensor) -> bool:
    """Whether an input has one entry for each token."""
    return isinstance(value, Tensor) and value.shape == ids.shape


def longest_row(prompt: Mapping[str, Any]) -> dict[str, Any]:
    """Of a prompt that is padded on the left, the row that has no padding."""
    ids, mask = prompt["input_ids"], prompt.get("attention_mask")
    row = 0 if mask is None else int(mask.sum(1).argmax())
    return {name: value[row : row + 1] if has_tokens(value, ids) else value for name, value in prompt.items()}


def within_context(
    model: Any, prompt: dict[str, Any], steps: int, may_exceed: bool
) -> tuple[dict[str, Any], int]:
    """The prompt, and as many steps as the model has positions for. A prompt that fills them is cut.

    With `may_exceed`, rotary embeddings set no limit.
    """
    config = model.config.get_text_config(decoder=True)
    names = "max_target_positions", "max_position_embeddings", "max_seq_len"
    limit = next((size for name in names if (size := getattr(config, name, None)) and size > 0), None)
    is_rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_theta", None)
    if limit is None or (may_exceed and is_rotary):
        return prompt, steps
    if model.config.is_encoder_decoder:
        return prompt, min(steps, limit)
    if (ids := prompt["input_ids"]).shape[1] >= limit and steps > 1:
        kept = max(limit - steps + 1, limit // 2)
        prompt = {
            name: value[:, -kept:] if has_tokens(value, ids) else value for name, value in prompt.items()
        }
    return prompt, min(steps, max(limit - prompt["input_ids"].shape[1] + 1, 1))
