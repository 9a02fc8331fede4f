"""A backend or a candidate whose one call decodes a whole reply, so that its cache stays where it runs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from numerics.model.capture.copier import Copier
from numerics.model.decoding.prompts import NoDecodingError
from numerics.model.decoding.steps import Inputs, decode
from numerics.runners.backends.base import Backend, CallableBackend
from numerics.runners.backends.build_request import BuildRequest


class Eager(CallableBackend):
    """`cpu` or `cuda` on the model's own code, in place of its graph."""

    casts = True

    def __init__(self, backend: Backend, shares: bool) -> None:
        """With `shares`, the model only reads its parameters, so on the CPU they need no copy."""
        self.name, self.facts, self.place = backend.name, backend.facts, backend.place
        self.wraps = backend.is_on_cuda or not shares

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        model: Callable[..., Any] = request.target.model
        return (
            model if self.wraps else Copier(request.precision, [nn.Parameter], deferral="lazy").model(model)
        )


class Decoder(CallableBackend):
    """It takes a `prompt` and `tokens` to feed, and gives `logits` and its `cache`, or else a `refusal`."""

    def __init__(self, backend: CallableBackend) -> None:
        self._backend = backend
        self.name, self.facts, self.place = backend.name, backend.facts, backend.place
        self.wraps, self.casts = backend.wraps, backend.casts
        self.keeps_compiles, self.takes_flags = backend.keeps_compiles, backend.takes_flags

    def load(self) -> None:
        self._backend.load()

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        built = self._backend.ship(request)

        def run(prompt: Inputs, tokens: Tensor) -> dict[str, Any]:
            try:
                steps = decode(request.target.model, built, prompt, tokens.shape[1], tokens)
            except NoDecodingError as error:
                return {"refusal": str(error)}
            return {"logits": steps.logits, **steps.cache}

        return run
