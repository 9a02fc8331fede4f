"""What a runtime is given for a program that was read from an ONNX file."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, fx


@dataclass(frozen=True)
class OnnxJob:
    """An ONNX file, with how its inputs and outputs map to a program's."""

    path: Path
    inputs: Mapping[str, int]
    """The place among the program's inputs of each of the file's."""
    outputs: tuple[str, ...]
    """The file's name for each of the program's outputs."""
    data: Collection[Path] = ()
    """The files that hold its weights."""
    keeper: object = field(default=None, compare=False)
    """A temporary file lasts as long as this does."""

    def content(self) -> list[Any]:
        """All that it stands for, wherever its files lie."""
        digests = []
        for path in (self.path, *sorted(self.data)):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return [digests, dict(self.inputs), self.outputs]

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return OnnxJob, (self.path, self.inputs, self.outputs, self.data)


class CutError(Exception):
    """A piece of a program that no ONNX graph can stand for."""


class OnnxFile(Protocol):
    """The ONNX graph behind a program."""

    def job(self, graph: fx.Graph) -> OnnxJob:
        """The file for the graph that was read from it, or a cut of it for a piece of that graph."""

    def holding(self, graph: fx.Graph, outcomes: Mapping[str, Tensor], further: Sequence[str]) -> "OnnxFile":
        """The same for a graph in which these values are held, and the `further` ones returned too."""

    def is_same(self, other: "OnnxFile | None") -> bool:
        """Whether both were read from one file, so that one build serves them."""
