"""Decoding as `generate` does it, with any callable in the place of the model's forward."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.tensors import named_leaves, results_of
from numerics._support.torch_internals.dynamo import unwrapped, wrapping_of
from numerics.model.decoding.prompts import CACHE_NAMES, NoDecodingError, generates, has_tokens

Inputs = Mapping[str, Any]
_KEPT_SETTINGS = "cache_implementation", "cache_config", "decoder_start_token_id", "bos_token_id"
"""Of a model's own settings, those that decide what its forward is given. The rest only pick tokens."""
_ENCODED = "encoder_outputs", "mm_encoder_outputs"


@dataclass(frozen=True)
class Steps:
    """What decoding gave."""

    logits: Tensor
    """By row, step and token."""
    cache: dict[str, Tensor]
    """After the last step, by each tensor's path in it."""


def decode(
    model: Any,
    built: Callable[..., Any],
    prompt: Inputs,
    steps: int,
    tokens: Tensor | None = None,
    use_cache: bool = True,
) -> Steps:
    """Have `built`, which has the interface of `model`, decode. It is fed `tokens`, or else its own best."""
    inner = unwrapped(built) if wrapping_of(built) else built
    if isinstance(inner, torch.fx.GraphModule | torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise NoDecodingError("it is a graph of the one forward pass")
    owner: Any = inner if generates(inner) else model
    forward = _Forward(built, inner, owner, prompt, use_cache)
    if owner.config.is_encoder_decoder and built is not owner:
        prompt = _with_blank_encoding(owner, prompt)
    _generate(owner, forward, prompt, steps, tokens, use_cache)
    return Steps(torch.stack(forward.logits, 1), tensors_of(forward.cache))


def whole_call(model: Any, prompt: Inputs, tokens: Tensor) -> dict[str, Any]:
    """The one call with no cache that gives the logits of every step. The model is not run."""
    from transformers.utils import ModelOutput

    last: dict[str, Any] = {}

    def forward(**inputs: Any) -> Any:
        last.update(inputs)
        return ModelOutput(logits=torch.zeros(len(tokens), 1, int(tokens.max()) + 1))

    has_encoder = model.config.is_encoder_decoder
    given = _with_blank_encoding(model, prompt) if has_encoder else prompt
    _generate(model, forward, given, tokens.shape[1], tokens, use_cache=False)
    if not has_encoder and last["input_ids"].shape[1] != prompt["input_ids"].shape[1] + tokens.shape[1] - 1:
        raise NoDecodingError("each step adds tokens of its own, so no one pass gives them all")
    rest = {
        name: value
        for name, value in prompt.items()
        if has_encoder or not has_tokens(value, prompt["input_ids"])
    }
    call = rest | {name: value for name, value in last.items() if value is not None and name not in _ENCODED}
    return call | ({"logits_to_keep": tokens.shape[1]} if "logits_to_keep" in call else {})


def cache_in(values: Any) -> Any:
    """Among a call's arguments or its outputs."""
    found = (values.get(name) for name in CACHE_NAMES) if isinstance(values, Mapping) else ()
    return next((cache for cache in found if cache is not None), None)


def tensors_of(cache: Any) -> dict[str, Tensor]:
    return {
        path: leaf
        for path, leaf in named_leaves(cache)
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel()
    }


def _with_blank_encoding(model: Any, prompt: Inputs) -> dict[str, Any]:
    """So that `generate` leaves the model's own encoder alone."""
    from transformers.modeling_outputs import BaseModelOutput

    rows = len(prompt[model.main_input_name])
    return {**prompt, "encoder_outputs": BaseModelOutput(last_hidden_state=torch.zeros(rows, 1, 1))}


def _generate(
    model: Any,
    forward: Callable[..., Any],
    prompt: Inputs,
    steps: int,
    tokens: Tensor | None,
    use_cache: bool,
) -> None:
    """Greedy, and past any end of text. Each architecture prepares the inputs of a step in its own way."""
    import transformers

    kept = {name: getattr(model.generation_config, name, None) for name in _KEPT_SETTINGS}
    if (start := prompt.get("decoder_input_ids")) is not None:
        kept["decoder_start_token_id"] = start[:, 0].tolist()
    settings = transformers.GenerationConfig(
        **(kept if use_cache else kept | {"cache_implementation": None, "cache_config": None}),
        max_new_tokens=steps,
        use_cache=use_cache,
        disable_compile=True,
    )
    host, kind = copy.copy(model), type(model)
    members = {"__call__": staticmethod(forward), "__module__": kind.__module__}
    host.__class__, host.generation_config = type(kind.__name__, (kind,), members), settings
    columns = iter(() if tokens is None else tokens.T)

    def force(_: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter_(1, next(columns)[:, None].to(scores.device), 1.0)

    transformers.GenerationMixin.generate(
        host, **prompt, generation_config=settings, logits_processor=[] if tokens is None else [force]
    )


class _Forward:
    """Makes each call of `generate` on what was built, and keeps the logits as they came."""

    def __init__(
        self, built: Callable[..., Any], inner: Any, owner: Any, prompt: Inputs, use_cache: bool
    ) -> None:
        self._built, self._is_model, self._use_cache = built, inner is owner, use_cache
        self._parameters = inspect.signature(
            inner.forward if isinstance(inner, nn.Module) else inner
        ).parameters
        self._main, self._encoded = owner.main_input_name, dict[str, Any]()
        self._source = prompt[self._main] if owner.config.is_encoder_decoder and built is not owner else None
        self.logits: list[Tensor] = []
        self.cache: Any = None

    def __call__(self, **inputs: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput
        from transformers.utils import ModelOutput

        if self._source is not None:  # Its first call runs its own encoder.
            del inputs["encoder_outputs"]
            inputs |= {self._main: self._source, **self._encoded}
        ids: Any = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        if self._use_cache and len(self.logits) == 1 and self.cache is None and ids.shape[1] > 1:
            raise NoDecodingError("the model keeps no cache")
        outputs = self._built(**inputs) if self._is_model else self._call_foreign(inputs)
        if not isinstance(outputs, ModelOutput):
            named = outputs if isinstance(outputs, Mapping) else {"logits": results_of(outputs)[0]}
            outputs = ModelOutput({**named, "logits": torch.as_tensor(named["logits"])})
        self.cache = cache_in(outputs) if cache_in(outputs) is not None else cache_in(inputs)
        if not (self._is_model or self.logits or tensors_of(self.cache)):
            raise NoDecodingError("it fills no cache")
        if self._source is not None and (hidden := outputs.get("encoder_last_hidden_state")) is not None:
            self._encoded = {"encoder_outputs": BaseModelOutput(last_hidden_state=hidden)}
        self.logits.append(outputs["logits"][:, -1].clone())
        return outputs

    def _call_foreign(self, inputs: dict[str, Any]) -> Any:
        """A function gets the arguments that it takes, with the cache under its own name for that."""
        parameters = self._parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        own = next((name for name in CACHE_NAMES if name in parameters), None)
        if not (own or takes_any):
            raise NoDecodingError("it takes no cache")
        inputs = {own if own and name in CACHE_NAMES else name: value for name, value in inputs.items()}
        first = next(iter(parameters.values()))
        is_renamed = first.kind <= first.POSITIONAL_OR_KEYWORD and first.default is first.empty
        args = [inputs.pop(self._main)] if is_renamed and self._main not in parameters else []
        return self._built(*args, **{k: v for k, v in inputs.items() if takes_any or k in parameters})
