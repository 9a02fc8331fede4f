"""Looking a tensor up among the target's values, whatever its layout."""

import functools
import heapq
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, fx

from numerics.diagnosis.locate.parting.layouts import EXACT, alike, blocks, figures, found_in, plain
from numerics.diagnosis.locate.parting.values import Values, is_view
from numerics.diagnosis.locate.suspects import computes
from numerics.model.program.nodes import float_dtypes, info

_WINDOW = 160
_PROBES = 12


class ValueIndex:
    """The target's values, by their figures and by their place in its graph."""

    def __init__(self, values: Values) -> None:
        self.values, self._nodes, rows = values, list[fx.Node](), []
        self._constants: list[fx.Node] = []
        self._is_reshaped, self._computes = functools.cache(self._only_reshapes), functools.cache(computes)
        weights: set[fx.Node] = set()
        for node in values.program.nodes[:-1]:
            value, sources = values.advance(node), node.all_input_nodes
            if node.op == "get_attr" or (
                is_view(node) and weights.issuperset(sources) and self._is_reshaped(node)
            ):
                weights.add(node)
            elif node in values.shapes and is_real(node):
                self._constants += [] if node in values.fed else [node]
                if not self._is_reshaped(node):
                    self._nodes.append(node)
                    rows.append(figures(value))
        self._table = np.array(rows).reshape(-1, 5)
        self._windows: dict[tuple[fx.Node, ...], list[fx.Node]] = {}
        self._weight_figures = functools.cache(lambda node: figures(values[node]))

    def _only_reshapes(self, node: fx.Node) -> bool:
        """Whether it has just the elements of its input."""
        shapes, source = self.values.shapes, next(iter(node.all_input_nodes), None)
        is_alike = node in shapes and source in shapes and info(source).dtypes == info(node).dtypes
        return is_alike and is_view(node) and shapes[node].numel() == shapes[source].numel()  # type: ignore[index]

    def same(self, own: Sequence[np.ndarray], tolerance: float = EXACT) -> list[fx.Node]:
        """The nodes that have any of these figures."""
        return [self._nodes[row] for one in own for row in np.flatnonzero(alike(self._table, one, tolerance))]

    def closest(self, own: np.ndarray, count: int) -> list[fx.Node]:
        """Of the nodes with as many elements, those whose figures are nearest."""
        rows = np.flatnonzero(self._table[:, 0] == own[0])
        return [self._nodes[row] for row in rows[np.abs(self._table[rows] - own).sum(1).argsort()[:count]]]

    def has_weight(self, tensor: Tensor) -> bool:
        """Whether the target has these very numbers: as one weight, as a part of one, or as several fused."""
        shapes, own = self.values.shapes, figures(tensor)
        weights = [node for node in shapes if node.op == "get_attr" and is_real(node)]
        same_size = (node for node in weights if shapes[node].numel() == tensor.numel())
        if any(alike(self._weight_figures(node), own, EXACT) for node in same_size):
            return True
        if tensor.dim() > 1:
            return any(found_in(self._lines, sums, 0)[0].all() for sums in _line_sums(tensor))
        wholes = (
            node for node in weights if len(shapes[node]) == 1 and shapes[node].numel() > tensor.numel()
        )
        flat = plain(tensor)[0].numpy().ravel()
        return any(found_in(self._ordered(node), flat, 0)[0].all() for node in wholes)

    @functools.cached_property
    def _lines(self) -> np.ndarray:
        matrices = (n for n, shape in self.values.shapes.items() if n.op == "get_attr" and len(shape) > 1)
        return np.sort(np.concatenate([[np.inf], *(s for n in matrices for s in _line_sums(self.values[n]))]))

    def near(self, anchors: tuple[fx.Node, ...]) -> list[fx.Node]:
        """The floating values that follow from these, nearest first. With none, the constants."""
        if not anchors:
            return self._constants[:_WINDOW]
        if anchors not in self._windows:
            found, pending = dict[fx.Node, None](), sorted((0, node) for node in anchors)
            while pending and len(found) < _WINDOW:
                steps, node = heapq.heappop(pending)
                for user in node.users if node not in found else ():
                    if user.op != "output":
                        heapq.heappush(pending, (steps + self._computes(user), user))
                found[node] = None
            self._windows[anchors] = [node for node in found if node in self.values.shapes and is_real(node)]
        return self._windows[anchors]

    def holding(self, tensor: Tensor, among: Sequence[fx.Node]) -> list[fx.Node]:
        """One node that has all of the tensor's elements, or several that together make it up."""
        values, codes = plain(tensor)
        flat = values.numpy().ravel("K")
        some = flat[:: max(flat.size // 997, 1)]
        some = some[some != 0]
        if (
            not some.size
            or (codes is not None and int(codes.max()) > 1)
            or (flat.size > 1 and not np.ptp(flat))
        ):
            return []
        probes, scale = some[np.linspace(0, some.size - 1, _PROBES).astype(int)], float(np.abs(some).mean())
        bounds = probes + np.outer([-1, 1], EXACT * (np.abs(probes) + scale))
        parts, covered = [], np.zeros(flat.size, bool)
        for node in itertools.filterfalse(self._is_reshaped, among):
            below, above = (ordered := self._ordered(node)).searchsorted(bounds)
            if np.count_nonzero(above - below) < (1 if ordered.size < flat.size else _PROBES):
                continue
            if (found := found_in(ordered, flat, scale)[0]).all():
                return [node]
            if (found & ~covered).sum() >= 0.9 * ordered.size:
                parts.append(node)
                if (covered := covered | found).all():
                    return parts
        return []

    def share(self, tensor: Tensor, node: fx.Node) -> float:
        """The share of the tensor's elements that the node has."""
        return float(found_in(self._ordered(node), plain(tensor)[0].numpy().ravel(), 0)[0].mean())

    def _ordered(self, node: fx.Node) -> np.ndarray:
        store, key = self.values.store, (node, "sorted")
        if key not in store:
            store.cache(key, torch.from_numpy(np.sort(plain(self.values[node])[0].numpy(), axis=None)))
        return store[key].numpy()


def _line_sums(weight: Tensor) -> list[np.ndarray]:
    """The squared lengths of its rows and of its columns."""
    squares = (plain(block)[0].flatten(1).square() for block in blocks(weight))
    rows, columns = zip(*((block.sum(1), block.sum(0)) for block in squares), strict=True)
    return [torch.cat(rows).numpy(), torch.stack(columns).sum(0).numpy()]


def is_real(node: fx.Node) -> bool:
    """Whether it gives one floating or complex tensor. Integers and masks say too little to be matched."""
    details = info(node)
    return not details.several and (
        bool(float_dtypes(node)) or any(d and d.is_complex for d in details.dtypes)
    )
