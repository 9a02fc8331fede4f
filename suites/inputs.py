"""Recipes for inputs. A recipe builds nothing until it is given a case's `Data`."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

INF, NAN = math.inf, math.nan


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


class Data:
    """A stream of random numbers, and the dtype to give them.

    NumPy has frozen the streams of `RandomState`. Those of its `Generator`, and of torch, may change.
    """

    def __init__(self, name: str, dtype: str) -> None:
        self.name, self.dtype_name = name, dtype
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.random = np.random.RandomState(np.frombuffer(digest(name), "<u4"))

    def tensor(self, values: Any) -> Tensor:
        # Processors differ on whether float64 reaches 16 bits in one rounding or two.
        wide = np.float64 if self.dtype == torch.float64 else np.float32
        return torch.from_numpy(np.array(values, dtype=wide)).to(self.dtype)

    def part(self, name: str) -> "Data":
        """A stream that does not depend on what has been drawn from this one."""
        return Data(f"{self.name}:{name}", self.dtype_name)


Input = Callable[[Data], Tensor]


def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Input:
    return lambda data: data.tensor(data.random.normal(mean, std, shape))


def uniform(*shape: int, low: float = 0.0, high: float = 1.0) -> Input:
    return lambda data: data.tensor(data.random.uniform(low, high, shape))


def binades(*shape: int, low: int, high: int, signed: bool = True) -> Input:
    """Magnitudes from 2**low to 2**high, with as many in each power of two."""

    def make(data: Data) -> Tensor:
        sizes = np.ldexp(data.random.uniform(1, 2, shape), data.random.randint(low, high, shape, "int32"))
        return data.tensor(sizes * data.random.choice([-1, 1] if signed else [1], shape))

    return make


def quarters(*shape: int, limit: int = 3, zero: bool = True) -> Input:
    """Multiples of 0.25 up to `limit`, which are exact in every dtype and often tie."""
    grid = [step / 4 for step in range(-4 * limit, 4 * limit + 1) if step or zero]
    return lambda data: data.tensor(data.random.choice(grid, shape))


def distinct(*shape: int) -> Input:
    """Up to 2,560 values, of which no two are equal in any dtype."""

    def make(data: Data) -> Tensor:
        sizes = np.ldexp(np.arange(128, 256.0)[:, None], np.arange(-14, -4, dtype="int32")).ravel()
        return data.tensor(data.random.choice(np.concatenate([sizes, -sizes]), shape, replace=False))

    return make


def floats(values: Any) -> Input:
    return lambda data: data.tensor(values)


def fixed(values: Any, dtype: torch.dtype = torch.int64) -> Input:
    """Values that keep their own dtype, whatever the case's."""
    return lambda data: torch.tensor(values, dtype=dtype)


def integers(*shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> Input:
    return lambda data: torch.from_numpy(np.asarray(data.random.randint(low, high, shape, "int64"))).to(dtype)


def permutations(rows: int, length: int, keep: int) -> Input:
    """Rows of `keep` indices below `length`, with none repeated in a row."""
    return lambda data: torch.tensor([data.random.permutation(length)[:keep].tolist() for _ in range(rows)])


def mask(*shape: int, share: float = 0.5) -> Input:
    return lambda data: torch.from_numpy(data.random.uniform(0, 1, shape) < share)


def by_dtype(default: Input, **others: Input) -> Input:
    """For ranges that reach to the ends of each dtype."""
    return lambda data: others.get(data.dtype_name, default)(data)


def holding(source: Input, *places: tuple[Any, float]) -> Input:
    """`source`, with a value put at each index."""

    def make(data: Data) -> Tensor:
        values = source(data)
        for index, value in places:
            values[index] = value
        return values

    return make


def transposed(source: Input) -> Input:
    return lambda data: source(data).transpose(-1, -2)


def strided(source: Input) -> Input:
    """Every other column, so that the memory has gaps."""
    return lambda data: source(data)[..., ::2]


def channels_last(source: Input) -> Input:
    return lambda data: source(data).contiguous(memory_format=torch.channels_last)


def fill_weights(module: nn.Module, data: Data) -> nn.Module:
    """`module` in eval mode and the case's dtype, with each weight drawn from a stream of its own name.

    Matrices keep the size of their input. No scale is 1 and no bias is 0, so that dropping one shows.
    """
    # diffusers overrides `to` with a warning that does not apply here.
    module = nn.Module.to(module, data.dtype).eval().requires_grad_(False)
    statistics = [(name, each) for name, each in module.named_buffers() if "running_" in name]
    for name, weight in (*module.named_parameters(), *statistics):
        if weight.dim() > 1:
            recipe = normal(*weight.shape, std=1 / math.sqrt(weight[0].numel()))
        elif name.endswith(("weight", "running_var")):
            recipe = uniform(*weight.shape, low=0.7, high=1.3)
        else:
            recipe = normal(*weight.shape, std=0.1)
        # Only some versions of transformers wrap CLIP's layers in a `text_model`.
        weight.copy_(recipe(data.part(name.removeprefix("text_model."))))
    return module
