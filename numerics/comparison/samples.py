"""The samples of one comparison. Their tensors wait on disk, so memory does not grow with their number."""

import contextlib
import io
import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import NumericsError, TargetError
from numerics._support.overlaps import overlap, with_sharing
from numerics._support.tensors import copy_of
from numerics._support.time_limits import stage
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.model.capture.copier import Copier
from numerics.model.inputs.sample_files import read_samples
from numerics.model.program.sample import Sample
from numerics.model.target import Target

_CONSTANTS = bool, int, float, str, type(None), type, torch.dtype, torch.device


@dataclass(eq=False)
class Family:
    """Samples that differ only in their values and sizes, which one graph may serve."""

    largest: int
    """The index of the one with the most elements."""
    extremes: dict[tuple[int, int, int], int] = field(default_factory=dict)
    """For each tensor, dimension and direction, the index of a sample that goes furthest."""


class Samples(contextlib.AbstractContextManager["Samples"], Sequence[Sample]):
    """Calls in order, in families."""

    def __init__(
        self, samples: Iterable[Sample], targets: Sequence[Target] = (), by_shape: bool = False
    ) -> None:
        """`targets` has a model for each sample, if they differ. With `by_shape`, a family has one shape."""
        self.targets = targets
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._rows: list[tuple[range, list[Any], Any]] = []
        self.shapes: list[tuple[tuple[int, ...], ...]] = []
        self.names: list[str] = []
        self.families: list[Family] = []
        """That of each sample."""
        self.can_travel = True
        """Whether a worker would get each of them as it is."""
        self._caveats: dict[str, None] = {}
        self._take(samples, by_shape)

    @stage("reading the samples")
    def _take(self, samples: Iterable[Sample], by_shape: bool) -> None:
        known: dict[str, Family] = {}
        for index, sample in enumerate(samples):
            self.names.append(sample.name or f"sample {index}")
            self._caveats |= dict.fromkeys(sample.caveats)
            leaves, layout = tree_flatten((sample.args, dict(sample.kwargs)))
            others = [
                Tensor if isinstance(leaf, Tensor) else Copier(device=None).value(leaf) for leaf in leaves
            ]
            self._write(sample, others, layout)
            self.can_travel &= can_travel(sample)
            kinds = [(tensor.dtype, tensor.dim(), tensor.is_contiguous()) for tensor in sample.tensors]
            constants = [other if isinstance(other, _CONSTANTS) else id(other) for other in others]
            self.families.append(
                known.setdefault(repr((layout, constants, kinds, by_shape and sample.shapes)), Family(index))
            )
            self._widen(self.families[-1], index)
        if not self._rows:
            raise NumericsError("there are no samples. Give at least one.")

    def _write(self, sample: Sample, others: list[Any], layout: Any) -> None:
        start = self._file.tell()
        content = io.BytesIO()
        copies = [copy_of(tensor, device=tensor.device) for tensor in sample.tensors]
        pairs = zip(with_sharing(copies, sample.tensors), sample.tensors, strict=True)
        torch.save([copy.requires_grad_(tensor.requires_grad) for copy, tensor in pairs], content)
        self._file.write(content.getbuffer())
        self._rows.append((range(start, self._file.tell()), others, layout))
        self.shapes.append(sample.shapes)

    def _widen(self, family: Family, index: int) -> None:
        family.largest = max(family.largest, index, key=lambda at: sum(map(math.prod, self.shapes[at])))
        for tensor, shape in enumerate(self.shapes[index]):
            for dim, sign in itertools.product(range(len(shape)), (1, -1)):
                held = family.extremes.setdefault((tensor, dim, sign), index)
                if sign * shape[dim] > sign * self.shapes[held][tensor][dim]:
                    family.extremes[tensor, dim, sign] = index

    def spanning(self, family: Family) -> list[Sample]:
        """The family's largest sample, and then those that reach the ends of its range of sizes."""
        return [self[index] for index in dict.fromkeys([family.largest, *family.extremes.values()])]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        place, others, layout = self._rows[index]
        self._file.seek(place.start)
        tensors = iter(torch.load(io.BytesIO(self._file.read(len(place))), weights_only=False))
        leaves = [next(tensors) if other is Tensor else other for other in others]
        args, kwargs = tree_unflatten(leaves, layout)
        return Sample(args, kwargs, tuple(self._caveats))

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def can_travel(sample: Sample) -> bool:
    """Pickling parts tensors that overlap, and makes functions anew, which a compile's guards see."""
    leaves = tree_flatten((sample.args, dict(sample.kwargs)))[0]
    return not (overlap(sample.tensors) or any(callable(e) and not isinstance(e, type) for e in leaves))


def given_samples(given: Any, call: Target, target: str, seed: int) -> Iterator[Sample]:
    """The samples that a caller means: a path, `file.py:fn`, an iterable, or a function that gives one."""
    if isinstance(given, str | os.PathLike):
        yield from read_samples(os.fspath(given), call, target, seed)
        return
    given = given() if callable(given) else given
    if isinstance(given, Mapping | Tensor) or not isinstance(given, Iterable):
        raise NumericsError(
            f"samples is a {type(given).__name__}. Give a list of argument tuples or of keyword dicts."
        )
    for index, value in enumerate(given):
        try:
            yield value if isinstance(value, Sample) else Target.checked(call.model, value).sample
        except TargetError as error:
            raise TargetError(f"sample {index}: {error}") from None
