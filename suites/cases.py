"""A case is data: an id and a way to build it. It knows no backend and no tolerance."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

if TYPE_CHECKING:
    import torch

DTYPES = ("float32", "float16", "bfloat16")


class Data:
    """Inputs in a case's dtype. They come from NumPy, whose streams do not depend on the processor."""

    def __init__(self, case: str, dtype: str) -> None:
        self.dtype = dtype
        self.random = np.random.default_rng(
            int.from_bytes(hashlib.sha256(case.encode()).digest()[:8], "little")
        )

    def tensor(self, values: np.ndarray) -> "torch.Tensor":
        import torch

        return torch.from_numpy(np.asarray(values)).to(getattr(torch, self.dtype))

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> "torch.Tensor":
        return self.tensor(self.random.normal(mean, std, shape))

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> "torch.Tensor":
        return self.tensor(self.random.uniform(low, high, shape))


@dataclass(frozen=True)
class Case:
    id: str
    build: Callable[[Data], tuple[Any, tuple[Any, ...]]]
    """Gives the model and its arguments."""
    dtypes: tuple[str, ...] = DTYPES

    def sample(self, dtype: str) -> tuple[Any, tuple[Any, ...]]:
        return self.build(Data(self.id, dtype))


def each_case(cases: Iterable[Case]) -> pytest.MarkDecorator:
    """Run a test once for each case and dtype."""
    listed = [pytest.param(case, dtype, id=f"{case.id}-{dtype}") for case in cases for dtype in case.dtypes]
    ids = [each.id for each in listed]
    if repeated := sorted({str(each) for each in ids if ids.count(each) > 1}):
        raise ValueError(f"these case ids are used twice: {', '.join(repeated)}")
    return pytest.mark.parametrize(("case", "dtype"), listed)
