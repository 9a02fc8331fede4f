"""`hf:NAME`: what `from_pretrained` gives at the declared precision."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from numerics._support.errors import NumericsError
from numerics._support.formats.floats import FLOATS
from numerics._support.tensors import map_tensors
from numerics.model.huggingface import pretrained_model, refuse_missing_weights
from numerics.model.program.sample import Sample
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.candidates.base import Candidate


class Pretrained(Candidate):
    """A candidate that is a Hugging Face checkpoint."""

    facts = Facts(compiles=False, fuses=False, exposes=False)
    packages: ClassVar = {"transformers": "transformers"}
    extra = "hf"
    can_move = True

    def __init__(self, spec: str) -> None:
        if not spec.removeprefix("hf:"):
            raise NumericsError("hf: names no model. Write it as hf:NAME or hf:FOLDER.")
        self.name, self._model = spec, spec.removeprefix("hf:")

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        """A quantised checkpoint keeps the floating dtype that it was saved with."""
        dtype = request.target.dtype() if request.target.autocast else request.dtype
        asked = getattr(torch, dtype) if dtype in FLOATS else None
        model, missing = pretrained_model(self._model, asked or "auto")

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(asked or model.dtype) if tensor.is_floating_point() else tensor

        first = request.target.sample
        own = Sample(map_tensors(cast, first.args), map_tensors(cast, dict(first.kwargs)))
        refuse_missing_weights(self._model, model, missing, own)
        model = model.to(self.place) if self.is_on_cuda else model

        def run(*args: Any, **kwargs: Any) -> Any:
            own = {
                key: value if key == "encoder_outputs" else map_tensors(cast, value)
                for key, value in kwargs.items()
            }
            return model(*map_tensors(cast, args), **own)

        return run
