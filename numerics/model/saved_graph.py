"""What the core knows of an ONNX model, without importing onnx."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from numerics._support.formats.precision import AS_IS, Precision
from numerics.model.program.sample import Sample


class SavedGraph:
    """A model that is a graph in a file. Calling it computes each node in its declared dtype."""

    name: str
    """What the user calls it."""
    input_names: list[str]
    precision = AS_IS
    """What it is converted to before it is judged as a candidate."""

    @cached_property
    def dtype(self) -> str:
        """The narrowest floating dtype of its inputs, outputs and weights."""
        raise NotImplementedError

    @cached_property
    def is_quantised(self) -> bool:
        raise NotImplementedError

    def sample_of(self, given: Mapping[int | str, Any], where: str) -> Sample:
        """The call with these inputs, by place or by name, in the dtypes that the file takes."""
        raise NotImplementedError

    def made_up(self, seed: int, sizes: Mapping[str, int] | None = None) -> Sample:
        """Valid inputs. `sizes` has a size for some of its open dimensions, by name."""
        raise NotImplementedError

    def source(self, call: Any, precision: Precision, seed: int) -> Any:
        """Its `Source` for a `Call` of it."""
        raise NotImplementedError
