"""Float64 work that is done once."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from numerics._support.tensors import named_leaves
from numerics.model.program.digests import digest, graph_digest, tensors_digest, weights_digest
from numerics.model.program.nodes import site_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample

T = TypeVar("T")


class Memo(dict[Hashable, Any]):
    """Results by key, for one program on one sample."""

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            self[key] = make()
        return self[key]


class Memos:
    """A memo for each program and sample, found by their content, for checks that each open a model anew."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._memos: dict[str, Memo] = {}
        self._sizes: dict[str, int] = {}

    def of(self, program: Program, sample: Sample, *context: Any) -> Memo:
        # Policies select ops by their place in the model, which is no part of a graph's digest.
        places = [site_of(node) for node in program.ops()]
        content = graph_digest(program), weights_digest(program), tensors_digest(sample.tensors)
        key = digest(*content, program.output_names, program.dtype, places, *context)
        self._sizes.pop(key, None)
        return self._memos.setdefault(key, Memo())

    def trim(self) -> None:
        """Drop the oldest memos until the rest fit the budget, in bytes."""
        for key in [key for key in self._memos if key not in self._sizes]:
            leaves = (leaf for _, leaf in named_leaves(self._memos[key]))
            self._sizes[key] = sum(
                leaf.numel() * leaf.itemsize for leaf in leaves if isinstance(leaf, Tensor)
            )
        while sum(self._sizes.values()) > self._budget:
            oldest = next(iter(self._sizes))
            del self._sizes[oldest], self._memos[oldest]
