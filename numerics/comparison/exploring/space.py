"""The calls that lie around one sample, each of them a few edits of it."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from numerics._support.tensors import copy_of
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.comparison.calls import Calls
from numerics.comparison.exploring.ranges import Axis, Ranges
from numerics.model.capture.flat import input_names
from numerics.model.capture.trace import READ
from numerics.model.inputs.domains import Domain, changing_together, span_of, widened
from numerics.model.program.nodes import float_dtypes, info, op_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.policy.ops import families, family, op_class
from numerics.reference.judge.explored import Scope

_LOOKUPS = families("embedding _embedding_bag embedding_bag index_select index")
_SIZING = families("repeat_interleave bincount one_hot item _local_scalar_dense")
_SIZING_GROWTH = 2
"""How far beyond the samples' values an input may go if sizes follow from it."""


class Step(enum.IntEnum):
    """The sorts of edit, in the order in which they are made."""

    STEER, SIZE, VALUES, IDS, LAYOUT = range(5)


Change = Callable[[list[Tensor], float, torch.Generator], object]
"""Replaces some of a call's tensors. It gives False if it cannot be made."""


@dataclass(frozen=True)
class Edit:
    """One way in which a call differs from the sample."""

    step: Step
    subject: str
    """What it changes, such as `x` or `x.shape[1]`."""
    predicate: str
    """What is then so of that. `{}` stands for the amount."""
    change: Change
    amount: float = 0
    """0 for an edit that is made or not. Any other is plainer, the nearer it is to 1 or -1."""
    seed: int = 0

    def __str__(self) -> str:
        amount = f"{self.amount:,.0f}" if self.step == Step.SIZE else f"{self.amount:.3g}"
        return f"{self.subject} {self.predicate.replace('{}', amount)}"


Edits = tuple[Edit, ...]


def words_for(edits: Edits) -> str:
    return ", and ".join(map(str, edits)) or "the sample is given again"


class Space:
    """The first sample, with what all the samples, the graph and the user's ranges say of its inputs."""

    def __init__(self, calls: Calls, program: Program) -> None:
        self.sample, self.program = calls.target.ordered().sample, program
        self.names, tensors = list(input_names(calls.target.ordered())), self.sample.tensors
        self.ranges = Ranges.of(calls.request.ranges, self.names, tensors)
        self.domains = [Domain.of(*pair) for pair in zip(self.names, tensors, strict=True)]
        self._largest = {axis: self.size_of(axis) for axis in self.axes()}
        for sample in calls.samples or ():
            self._take_in(replace(calls.target, sample=sample).ordered())
        sizing = _upstream(program, _sets_a_size)
        for place, node in enumerate(program.placeholders):
            domain, rows = self.domains[place], _rows_looked_up(node, program)
            is_lookup = rows and domain.kind in ("integer", "mask") and domain.dtype != torch.bool
            self.domains[place] = replace(
                domain,
                kind="ids" if is_lookup else domain.kind,
                rows=rows,
                limits=self.ranges.values.get(place),
                sets_sizes=node in sizing,
            )

    def _take_in(self, target: Target) -> None:
        for name, tensor in zip(input_names(target), target.sample.tensors, strict=True):
            if name in self.names and self.domains[place := self.names.index(name)].kind != "fixed":
                self.domains[place] = self.domains[place].covering(tensor)
                for dim, size in enumerate(tensor.shape):
                    self._largest[place, dim] = max(self._largest.get((place, dim), 0), size)

    def axes(self) -> list[Axis]:
        return [(place, dim) for place in self.places() for dim in range(self.sample.tensors[place].ndim)]

    def size_of(self, axis: Axis) -> int:
        return self.sample.shapes[axis[0]][axis[1]]

    def places(self, *kinds: str) -> list[int]:
        """Those of the inputs of these kinds, or of all that can be changed."""
        pairs = enumerate(self.domains)
        return [at for at, domain in pairs if (domain.kind in kinds if kinds else domain.kind != "fixed")]

    def groups(self, *kinds: str) -> Iterator[list[int]]:
        for names in changing_together(self.names[place] for place in self.places(*kinds)):
            yield [self.names.index(name) for name in names]

    def subject(self, places: Sequence[int]) -> str:
        first, *others = (self.names[place] for place in places)
        return first if not others else f"each of {first} and {others[0] if len(others) == 1 else 'its like'}"

    def made(self, edits: Edits, within_limits: bool = True) -> Sample | None:
        """The sample after the edits. None where one of them cannot be made."""
        own, places = self.sample.tensors, self.places()
        domains = self.domains if within_limits else [replace(one, limits=None) for one in self.domains]
        tensors = [
            _inside(widened(own[at]), domains[at]) if at in places else own[at] for at in range(len(own))
        ]

        def apply(chosen: Iterator[Edit]) -> bool:
            return all(
                edit.change(tensors, edit.amount, torch.Generator().manual_seed(edit.seed)) is not False
                for edit in sorted(chosen, key=lambda edit: edit.step)
            )

        if not apply(edit for edit in edits if edit.step != Step.LAYOUT):
            return None
        for place in places:
            domain, (low, high) = domains[place], span_of(tensors[place])
            has_grown = max(-low, high) > _SIZING_GROWTH * max(-domain.seen[0], domain.seen[1], 1)
            if domain.sets_sizes and has_grown and not domain.limits:
                return None
            tensors[place] = _laid_out_as(domain.fitted(tensors[place]), own[place])
        if not apply(edit for edit in edits if edit.step == Step.LAYOUT):
            return None
        leaves, layout = tree_flatten((self.sample.args, dict(self.sample.kwargs)))
        new = iter(tensors)
        return Sample(
            *tree_unflatten([next(new) if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout)
        )

    def scope_of(self, sample: Sample) -> Scope:
        """A size counts as inside the samples' own if it is no larger than they are."""
        tensors, ranges = sample.tensors, self.ranges
        values = {at: self.domains[at].is_ordinary(tensors[at]) for at in self.places()}
        sizes = {axis: sample.shapes[axis[0]][axis[1]] <= self._largest[axis] for axis in self.axes()}
        ranged = {
            sample.shapes[place][dim] for place, dim in ranges.sizes
        }  # Others may have to agree with it.
        is_inside = (
            all(is_seen or place in ranges.values for place, is_seen in values.items())
            and all(is_seen or sample.shapes[at][dim] in ranged for (at, dim), is_seen in sizes.items())
            and all(low <= sample.shapes[at][dim] <= high for (at, dim), (low, high) in ranges.sizes.items())
        )
        if ranges and is_inside:
            return Scope.RANGE
        return Scope.SAMPLES if all(values.values()) and all(sizes.values()) else Scope.BEYOND


def _inside(values: Tensor, domain: Domain) -> Tensor:
    """A sample that lies outside the user's range is stretched over it."""
    low, high = span_of(values)
    if not domain.limits or values.is_complex() or domain.limits[0] <= low <= high <= domain.limits[1]:
        return values
    share = (values - low) / ((high - low) or 1)
    return (domain.limits[0] + share * (domain.limits[1] - domain.limits[0])).to(values.dtype)


def _laid_out_as(tensor: Tensor, own: Tensor) -> Tensor:
    """On the device of the sample's own, and with its strides if it has its shape."""
    if tensor.shape != own.shape or 0 in own.stride():
        return tensor.to(own.device).contiguous().requires_grad_(own.requires_grad)
    return copy_of(own, device=own.device).copy_(tensor).requires_grad_(own.requires_grad)


def _rows_looked_up(node: fx.Node, program: Program) -> int | None:
    """The length of the shortest table that an integer indexes."""
    found = []
    for user in node.users if not float_dtypes(node) else ():
        name, table = family(op_of(user)), next(iter(user.all_input_nodes))
        if name in _LOOKUPS and table is not node:
            if table.op == "get_attr":
                dim = user.args[1] if name == "index_select" else 0
                found.append(program.weights[str(table.target)].shape[dim])
        elif op_class(op_of(user)) in ("movement", "cast") and (table is node or name == "where"):
            found.append(_rows_looked_up(user, program))
    return min(filter(None, found), default=None)


def _sets_a_size(node: fx.Node) -> bool:
    is_read = READ in node.meta and not node.meta[READ].shape_only
    is_whole = not float_dtypes(node) and info(node).dtypes != (torch.bool,)
    return is_whole and (is_read or family(op_of(node)) in _SIZING)


def _upstream(program: Program, ends: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """The nodes whose values reach one that `ends` holds for, other than through a comparison."""
    found: set[fx.Node] = set()
    for node in reversed(program.nodes[:-1]):
        passing = (user for user in node.users if user in found and info(user).dtypes != (torch.bool,))
        if ends(node) or any(passing):
            found.add(node)
    return found
