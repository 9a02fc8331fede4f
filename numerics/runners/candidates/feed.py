"""From the model's arguments to the inputs of a built file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import NumericsError
from numerics.model.inputs.input_files import in_declared_order
from numerics.model.inputs.tensor_files import converted
from numerics.model.program.sample import Sample
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.candidates.matching import matched, mismatch


@dataclass(frozen=True)
class Port:
    """What a built file takes for one input. None stands for whatever it is given."""

    shape: Sequence[int] | None
    dtype: torch.dtype | None
    device: torch.device | str = "cpu"


class Feed:
    """Turns each sample into the tensors that a built file takes."""

    def __init__(self, request: BuildRequest, ports: Mapping[str, Port], name: str) -> None:
        """Pair each port with an input of the model. There may be none for an input that nothing reads."""
        self._request, self._ports, self._name = request, ports, name
        ours = {key: tensor.shape for key, tensor in in_declared_order(request.target).items()}
        theirs = {key: port.shape for key, port in ports.items()}
        pairs = matched(ours, theirs, f"inputs of {name}") if ports else {}
        self._sources = {port: own for own, port in pairs.items()}
        if len(self._sources) < len(ports):
            raise mismatch(ours, theirs, f"inputs of {name}")

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """A tensor for each port, in their order."""
        given = self._request.named(Sample(args, kwargs))
        if missing := [own for own in self._sources.values() if own not in given]:
            raise NumericsError(f'{self._name} takes "{missing[0]}", which a sample lacks. Add it there.')
        return {key: self._fitted(given[self._sources[key]], key) for key in self._ports}

    def _fitted(self, tensor: Tensor, key: str) -> Tensor:
        """A float that overflows the port's format becomes infinite, as it would in deployment."""
        port = self._ports[key]
        if port.dtype and not (port.dtype.is_floating_point and tensor.is_floating_point()):
            tensor = converted(tensor, port.dtype, f'input "{self._sources[key]}"', self._name)
        return tensor.to(port.device, port.dtype)
