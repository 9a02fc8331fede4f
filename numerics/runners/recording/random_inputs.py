"""The same random weights and inputs on every machine.

Under one seed, `torch.rand` in float32 gives the same bits everywhere. `randn` and `uniform_` do not: their
last bits depend on the processor, and their 16-bit values on the version of torch. So a recording keeps what
was drawn, as its difference from a value that any machine can work out, and a replay draws it again.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numerics._support.errors import NumericsError
from numerics._support.torch_internals import (
    Args,
    DispatchMode,
    Kwargs,
    named_arguments,
    without_dispatch_modes,
)
from numerics.model.program.digests import digest, tensors_digest
from numerics.runners.recording.entries import RandomTensor, RandomTensors, encode
from numerics.runners.recording.folder import Sink
from numerics.runners.recording.reader import Recording
from numerics.runners.recording.tensors import Packer, Unpacker

# Only ops that read no tensor's values, so that a stored draw cannot hide a change in one.
_NORMAL, _UNIFORM = ("normal", {"mean": 0, "std": 1}), ("uniform", {"from": 0, "to": 1})
_DISTRIBUTIONS: dict[str, tuple[str, dict[str, int]]] = {
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_"), _NORMAL),
    **dict.fromkeys(("rand", "rand_like", "uniform_"), _UNIFORM),
    "log_normal_": ("log_normal", {"mean": 1, "std": 2}),
    "cauchy_": ("cauchy", {"median": 0, "sigma": 1}),
}
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_VALUES = 1 << 25
"""How many drawn values of one case are stored."""


class RandomInputs(DispatchMode):
    """While a case is built, repeats the draws that `recordings` hold, and notes them all if `keep`."""

    def __init__(self, case: str, recordings: Iterable[Recording], keep: bool) -> None:
        super().__init__()
        self._case, self._left = case, _MOST_VALUES * keep
        held = [(recording, entry) for recording in recordings for entry in recording.drawn]
        self._held = sorted(held, key=lambda entry: entry[1].case != case)
        self._opened: dict[int, Unpacker] = {}
        self._damage: NumericsError | None = None
        self._packer = Packer()
        self._noted: dict[str, RandomTensor] = {}
        self.has_work = keep or bool(held)

    def __exit__(self, *exception: Any) -> None:
        """Damage is reported here, where it cannot be taken for a fault of the code that drew."""
        super().__exit__(*exception)
        if self._damage:
            raise self._damage

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        namespace, _, name = str(op).rpartition(".")[0].partition(".")
        if namespace != "aten" or name not in _DISTRIBUTIONS:
            return op(*args, **kwargs)
        given, (kind, defaults) = named_arguments(op, args, kwargs), _DISTRIBUTIONS[name]
        generator = given.get("generator") or torch.default_generator
        parameters = [given.get(key, default) for key, default in defaults.items()]
        state = generator.get_state()
        result = op(*args, **kwargs)
        if generator.device.type == "cpu" and _may_differ(result, kind, parameters):
            with without_dispatch_modes(), torch.no_grad():
                self._drew(result, kind, [float(parameter) for parameter in parameters], state)
        return result

    def _drew(self, result: Tensor, kind: str, parameters: list[float], state: Tensor) -> None:
        # The state's own bytes depend on the platform. A short normal draw also shows its spare value.
        coming = torch.randn(4, generator=_generator(state), dtype=torch.float32, device="cpu").tolist()
        key = digest(coming, kind, parameters, list(result.shape), result.is_contiguous(), result.dtype)[:32]
        bits = _BITS[result.itemsize]

        def expected() -> Tensor:
            return _expected(kind, parameters, _generator(state), result).view(bits)

        if (found := self._find(key, _values_digest(result))) is not None:
            recorded = (found[0] ^ expected()).view(result.dtype)
            if _values_digest(recorded) == found[1]:
                result.copy_(recorded.reshape(result.shape))
        if key not in self._noted and result.numel() <= self._left:
            self._left -= result.numel()
            difference = self._packer.add(result.detach().flatten().view(bits) ^ expected())
            self._noted[key] = RandomTensor(digest=_values_digest(result), difference=difference)

    def _find(self, key: str, own: str) -> tuple[Tensor, str] | None:
        """The stored difference and the digest of a draw that was not the same as ours."""
        recording, entry = next((row for row in self._held if key in row[1].draws), (None, None))
        if recording is None or entry is None or entry.draws[key].digest == own:
            return None
        if id(entry) not in self._opened:
            try:
                self._opened[id(entry)] = Unpacker(recording.data(entry))
            except NumericsError as error:
                self._damage = error
                return None
        return self._opened[id(entry)].tensor(entry.draws[key].difference), entry.draws[key].digest

    def save(self, sink: Sink) -> None:
        if self._noted:
            name = digest(self._case, list(self._noted))[:20]
            sink(encode(RandomTensors(case=self._case, draws=self._noted), name, self._packer.packed()))


def _may_differ(result: Tensor, kind: str, parameters: list[Any]) -> bool:
    if type(result) not in (Tensor, nn.Parameter) or not result.is_cpu or not result.is_floating_point():
        return False
    if (
        not all(isinstance(parameter, int | float) for parameter in parameters)
        or result.itemsize not in _BITS
    ):
        return False
    return result.numel() > 0 and (kind != "uniform" or parameters != [0, 1] or result.itemsize == 2)


def _values_digest(tensor: Tensor) -> str:
    return tensors_digest([tensor.detach().flatten().contiguous()])[:32]


def _generator(state: Tensor) -> torch.Generator:
    return torch.Generator().set_state(state)


def _expected(kind: str, parameters: list[float], generator: torch.Generator, like: Tensor) -> Tensor:
    """Nearly what torch draws. Each function is rounded to float32, which hides its library's last bits."""
    source = torch.promote_types(like.dtype, torch.float32)
    first, second = torch.tensor(parameters, dtype=source, device="cpu").numpy()
    values = torch.rand(like.numel(), generator=generator, dtype=source, device="cpu").numpy()
    with np.errstate(all="ignore"):
        if kind == "uniform":
            values = values.astype(np.float64) * (second - first) + first
        elif kind == "normal":  # Box-Muller, on blocks of 8 pairs.
            blocks = values[: len(values) // 16 * 16].reshape(-1, 2, 8)
            radius = np.sqrt(-2 * np.log(1 - blocks[:, 0].astype(np.float64)).astype(np.float32))
            angle = (np.float32(2 * math.pi) * blocks[:, 1]).astype(np.float64)
            blocks[:, 0] = radius * np.cos(angle).astype(np.float32)
            blocks[:, 1] = radius * np.sin(angle).astype(np.float32)
            values = values.astype(np.float64) * second + first
    return torch.from_numpy(values).to(source).to(like.dtype)
