"""The small view of a graph that every reader makes and every rule reads.

A node is one value. Its `kind` is the ATen family of its op, such as `add` or `softmax`, except for these:

| Kind | Inputs | Stands for |
|---|---|---|
| `input`, `constant` | none | the leaves; a literal is a constant of its own at each use |
| `to`, `view` | the value | casts, and the ops that keep every element |
| `full` | the number | a tensor made from one number |
| `select` | the value | the ops that keep some elements |
| `join` | the values | concatenation, padding, and the result of a branch |
| `carry` | the first value | what a loop hands to its body |
| `where` | condition, then, else | also `masked_fill` |
| `maximum`, `minimum` | value, bound | also each side of a clamp |
| `arange` | start, end, step | also an iota |
| `size`, `item`, `argmax` | the tensor | a size, a number read back, and any op that gives positions |
"""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from numerics._support.formats.floats import Format, format_of
from numerics.linting.spans import Span

Shape = tuple[int | None, ...]
KEEPS_VALUES = frozenset({"to", "view", "full"})
MOVES_VALUES = KEEPS_VALUES | {"select", "join"}
_format_of = functools.cache(format_of)


@dataclass(frozen=True, slots=True)
class Place:
    """Where in the model a node comes from, as far as the graph says."""

    module: str | None = None
    file: str | None = None
    line: int | None = None
    source_op: str | None = None
    occurrence: int | None = None
    source_node: str | None = None
    """The name of the node in the model's own graph."""


NOWHERE = Place()


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One op, input or constant of a linted graph."""

    name: str
    op: str
    """As the graph spells it."""
    kind: str
    inputs: list["Node"]
    """The operands whose values it reads. Indices and sizes are left out."""
    dtype: str | None
    shape: Shape | None = None
    place: Place = NOWHERE
    aten: str = ""
    """The op as a policy names it."""
    options: Mapping[str, Any] = field(default_factory=dict)
    span: Span | None = None
    scalar: bool = False
    """Whether it is a plain number, and not a tensor."""
    accumulator: str | None = None
    """The dtype of its running total, where the graph states one."""
    terms: int | None = None
    """How many values go into each result."""
    label: str | None = None
    """The user's name for an input or a weight."""
    unknown: str | None = None
    """Why the rules cannot look into it."""

    @property
    def format(self) -> Format | None:
        return _format_of(self.dtype)

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and self.dtype.startswith(("int", "uint"))

    @property
    def size(self) -> int | None:
        return count_of(self.shape)

    @property
    def value(self) -> float | None:
        """The one value that every element is known to have."""
        return self.span.single if self.span else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Several times as fast to pickle as the default for slots."""
        return Node, _fields_of(self)

    def __repr__(self) -> str:
        return f"<{self.name} = {self.op}({', '.join(node.name for node in self.inputs)}): {self.dtype}>"


_fields_of = operator.attrgetter(*(other.name for other in fields(Node)))


@dataclass(frozen=True)
class Graph:
    """The nodes that one reader made of a model."""

    reader: str
    nodes: list[Node]
    """Each after its inputs. Branches, loop bodies and functions are inlined."""
    outputs: list[Node]
    notes: tuple[str, ...] = ()
    """What the reader had to assume."""

    @property
    def op_count(self) -> int:
        return sum(node.kind not in ("input", "constant") for node in self.nodes)


def count_of(shape: Shape | None) -> int | None:
    return None if shape is None or None in shape else math.prod(size or 0 for size in shape)


def extent(shape: Shape | None, dims: Any) -> int | None:
    """The number of elements along `dims`: one, several, or all where there is none."""
    dims = [dims] if isinstance(dims, int) else dims
    if shape is None or not dims:
        return count_of(shape)
    if not isinstance(dims, list | tuple) or not all(
        isinstance(dim, int) and -len(shape) <= dim < len(shape) for dim in dims
    ):
        return None
    return count_of(tuple(shape[dim] for dim in dims))
