"""Following a candidate's graph in float64 beside the target's, and mending it wherever the two part.

A value that the target lacks is no fault: it may be a step of another formula. They part where no later value
is the target's again. One of the target's values is then put in, so each piece is judged on true inputs.
"""

import functools
import heapq
import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, fx

from numerics._support.errors import OpError, counted
from numerics._support.formats.floats import is_wider
from numerics._support.formats.rounding import roundoff
from numerics._support.logs import Progress
from numerics._support.torch_internals import named_arguments
from numerics.diagnosis.locate.parting.guesses import Guess, Guesser
from numerics.diagnosis.locate.parting.index import ValueIndex, is_real
from numerics.diagnosis.locate.parting.layouts import (
    EXACT,
    Crop,
    Layout,
    by_rank,
    distance,
    figures,
    plain,
    put_in,
)
from numerics.diagnosis.locate.parting.values import Values, ancestors, viewed
from numerics.diagnosis.locate.suspects import computes, reached
from numerics.diagnosis.names import pattern
from numerics.model.program.nodes import float_dtypes, info, is_op, op_of
from numerics.policy.ops import PRODUCTS, families, family, op_class
from numerics.reference.wide import wide_dtype
from numerics.runners.sessions.traced import OPAQUE

MATCHED, CARRIED, LOST = "matched", "carried", "lost"
"""A value is the target's, is only moved from such values or from weights, or is neither."""
TIGHT = 5e-7
"""The error that is put down to a constant written with float32's digits."""
_TABLES = 1e-5
"""How far two sound ways to fill a float32 table may differ, as for the sines of large angles."""
_LINEAR = families("add sub rsub mul div neg sum mean")
_ANCHORS, _NEAREST, _GUESSES = 4, 24, 3
SHALLOW = 3
"""Behind more layers than this with no match, only a cheap look-up is made."""
_TRIAL_STEPS, _MISSES = 80, 10
"""A trial ends after so many ops, or so many that should have matched."""
_MOST_WORK = 2500
"""After so many ops in the trials of one search, it tries only a few values at each product."""
_FULL_PASSES, _MOST_PARTINGS = 6, 400
_RELATED = 0.5
"""A value that errs by more than this may have nothing to do with the candidate's."""
_NOT, _PARTLY, _WHOLLY = range(3)


@dataclass(frozen=True)
class Standing:
    """How one of the candidate's values stands to the target's."""

    status: str
    anchors: tuple[fx.Node, ...] = ()
    """The target's nodes that have this value, or else the last ones that it was computed from."""
    starts: tuple[float, ...] = ()
    """Where it may begin in them, as shares of a dimension, if it is a part such as one step or tile."""
    depth: int = 0
    """How many layers with weights it has come through since."""
    steps: int = 0
    """And how many ops."""
    tolerance: float = 0.0


@dataclass(frozen=True)
class Parting:
    """A value of the candidate's that is wrong on true inputs, with the one that it should be."""

    node: fx.Node
    counterpart: fx.Node
    layout: Layout
    crop: Crop
    standing: Standing
    error: float
    region: tuple[fx.Node, ...]
    """The nodes that it is computed from, in order, from the last matched ones on."""


def place_of(node: fx.Node) -> tuple[Any, ...]:
    """What the copies of an op in repeated layers and calls have in common."""
    details = info(node)
    return details.file, details.line, op_of(node), pattern(details.module, outermost=False), details.backward


class Walk:
    """After `run`, the candidate's values are those with every parting mended."""

    def __init__(
        self,
        own: Values,
        index: ValueIndex,
        outputs: Mapping[fx.Node, fx.Node],
        quantised: float | None = None,
    ) -> None:
        """`outputs` pairs the candidate's with the target's. `quantised` is the error of a quantiser."""
        self.own, self.index, self.target, self.outputs = own, index, index.values, outputs
        self._loose = quantised or max(2 * roundoff(own.program.dtype), _TABLES)
        self._least = quantised or TIGHT
        self.standings: dict[fx.Node, Standing] = {}
        self.partings: list[Parting] = []
        self._work = 0
        self._seen: dict[Any, tuple[Any, set[Any]]] = {}
        """For the place of each parting, that of its counterpart and those of the ops behind it."""
        self._inputs = dict(zip(own.program.placeholders, self.target.program.placeholders, strict=True))
        self.is_foreign = functools.cache(lambda node: node in own.shapes and not index.has_weight(own[node]))
        self.guesser = Guesser(own, self.target, lambda node: not self._is_lost(node))

    def run(self, progress: Progress) -> None:
        while len(self.partings) < _MOST_PARTINGS:
            progress(f"following the candidate, past {counted(len(self.partings), 'difference')}")
            found = self._advance()
            wrong = list(filter(self._is_lost, self.outputs))
            if not (found or wrong):
                return
            lost = [] if found else self._lost_behind(wrong)
            self._mend(
                found or self._repeat_among(lost) or self._mend_among(lost) or self._at_output(min(wrong))
            )

    def _advance(self) -> Parting | None:
        """Go to the end, as only the outputs show that a new place is wrong. Stop at one seen before."""
        for node in itertools.filterfalse(self.standings.__contains__, self.own.program.nodes[:-1]):
            self._visit(node)
            if self._seen and self.standings[node].depth == SHALLOW and self.has_weights(node):
                lost = self._lost_behind([node])
                is_long = len(self._seen) > _FULL_PASSES
                if found := self._repeat_among(lost) or (is_long and self._mend_among(lost)):
                    return found
        return None

    def _repeat_among(self, lost: Sequence[fx.Node]) -> Parting | None:
        """A parting like an earlier one, as in the next layer or step, with nothing else behind it."""
        for node in (node for node in lost if place_of(node) in self._seen and node in self.own.shapes):
            other, places = self._seen[place_of(node)]
            if self._places_behind(node) <= places:
                return self._mend_among([node], other)
        return None

    def _places_behind(self, node: fx.Node) -> set[Any]:
        return {place_of(n) for n in self._lost_behind([node]) if computes(n) and n in self.own.fed}

    def wanted(self, parting: Parting) -> Tensor:
        return parting.layout(self.target[parting.counterpart])

    def given(self, parting: Parting) -> Tensor:
        """The candidate's own value there, before it was mended."""
        return self.own.store[parting.node, "unmended"][parting.crop]

    def _is_lost(self, node: fx.Node) -> bool:
        return node in self.standings and self.standings[node].status == LOST

    def _visit(self, node: fx.Node) -> None:
        value = self.own.advance(node)
        standing, true = self._examine(node, value, self.standings)
        self.standings[node] = standing
        if is_op(node) and node in self.own.shapes:
            self.guesser.note(node, standing.anchors if standing.status == MATCHED else ())
        if true is not value:
            self.own.store[node] = true

    def _examine(self, node: fx.Node, value: Any, known: Mapping[fx.Node, Standing]) -> tuple[Standing, Any]:
        """How the value stands, and the one to go on with: the target's, if it is that but rounded."""
        if node.op != "call_function":
            return Standing(CARRIED, (self._inputs[node],) if node in self._inputs else ()), value
        standing = self._inherited(node, known)
        if node in self.outputs:
            standing = replace(standing, status=LOST, tolerance=self._tolerance(node, known))
            is_right = distance(value, self.target[self.outputs[node]]) <= standing.tolerance
            return Standing(MATCHED, (self.outputs[node],)) if is_right else standing, value
        if standing.status == CARRIED or node not in self.own.shapes or not is_real(node):
            return standing, value
        own = [figures(value[crop]) for crop in self.guesser.crops(value)]
        is_shallow = standing.depth < SHALLOW
        near = self.index.near(standing.anchors) if is_shallow or self._is_cut(node) else []
        same, starts = self.index.same(own), tuple[float, ...]()
        found = ([other for other in same if other in near] or same)[:_ANCHORS]
        if not found and near and (found := self.index.holding(value, near)):
            starts = _starts(value, self.target[found[0]], standing.starts) if len(found) == 1 else ()
            starts = starts or standing.starts
        if found:  # An op that changes nothing, as adding zero does, is no evidence of anything.
            is_fed_truly = all(known[source].status != LOST for source in node.all_input_nodes)
            is_idle = is_fed_truly and set(found) & set(standing.anchors)
            return Standing(CARRIED if is_idle else MATCHED, self._anchors(found), starts), value
        standing = replace(standing, tolerance=self._tolerance(node, known))
        if is_shallow and (close := self._rounded(node, value, own, standing)):
            return Standing(MATCHED, self._anchors([close[0]]), standing.starts), close[1]
        return standing, value

    def _anchors(self, nodes: Sequence[fx.Node]) -> tuple[fx.Node, ...]:
        return tuple(sorted(self.target.fed.intersection(nodes))[-_ANCHORS:])

    def _inherited(self, node: fx.Node, known: Mapping[fx.Node, Standing]) -> Standing:
        sources = [known[source] for source in sorted(node.all_input_nodes, reverse=True)]
        if node.meta.get(OPAQUE):
            fed = (known[n] for n in reversed(self.own.program.nodes) if n < node and n in known)
            return replace(next((last for last in fed if last.anchors), Standing(LOST)), status=LOST)
        is_lost = any(source.status == LOST for source in sources)
        is_new = (
            computes(node) and any(d and (d.is_floating_point or d.is_complex) for d in info(node).dtypes)
        ) or (self.narrows(node))
        starts = [*self._slice_start(node), *next((source.starts for source in sources if source.starts), ())]
        return Standing(
            LOST if is_lost or is_new else CARRIED,
            self._anchors([anchor for source in sources for anchor in source.anchors]),
            tuple(dict.fromkeys(starts))[:2],
            max((source.depth for source in sources), default=0) + self.has_weights(node),
            max((source.steps for source in sources), default=0) + (is_new and node in self.own.fed),
        )

    def narrows(self, node: fx.Node) -> bool:
        """Whether it casts to a dtype that is narrower than the declared one."""
        is_cast = is_op(node) and op_class(op_of(node)) == "cast"
        return is_cast and any(is_wider(self.own.program.dtype, name) for name in float_dtypes(node))

    def _slice_start(self, node: fx.Node) -> list[float]:
        """For a slice of an input, where it begins."""
        name = family(op_of(node)) if is_op(node) else ""
        if name not in ("slice", "select", "narrow") or not self._is_cut(node):
            return []
        if not all(n.op == "placeholder" or not computes(n) for n in ancestors(node, lambda _: False, 4)):
            return []
        given = named_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
        start, size = (
            given.get("start", given.get("index")) or 0,
            self.own.shapes[given["self"]][given["dim"]],
        )
        return [start % size / size] if isinstance(start, int) and node in self.own.fed else []

    def _is_cut(self, node: fx.Node) -> bool:
        shapes, source = self.own.shapes, next(iter(node.all_input_nodes), None)
        is_less = node in shapes and source in shapes and shapes[node].numel() < shapes[source].numel()
        return is_less and not computes(node)

    def has_weights(self, node: fx.Node) -> bool:
        is_product = is_op(node) and op_class(op_of(node)) in ("matmul", "convolution")
        return is_product and node in self.own.fed and not self.own.fed.issuperset(node.all_input_nodes)

    def _tolerance(self, node: fx.Node, known: Mapping[fx.Node, Standing]) -> float:
        """Loose if a rounded constant that the target lacks goes into it, or an op with no float64 form."""
        if node not in self.own.fed or node.meta.get(OPAQUE) or op_of(node) in self.own.wide.unlifted:
            return self._loose
        behind = ancestors(
            node, lambda other: known[other].status == MATCHED or bool(known[other].tolerance), 40
        )
        if any(known[n].tolerance == self._loose or op_of(n) in self.own.wide.unlifted for n in behind[1:]):
            return self._loose
        is_rounded = any(
            other.op == "get_attr" and is_real(other) and self.is_foreign(other) for other in behind
        )
        return self._loose if is_rounded else self._least

    def _rounded(
        self, node: fx.Node, value: Tensor, own: list[np.ndarray], standing: Standing
    ) -> tuple[fx.Node, Tensor] | None:
        near, same = self.index.near(standing.anchors), self.index.same(own, standing.tolerance)
        others = [other for other in same if other in near]
        if standing.starts and standing.tolerance == self._loose and standing.steps <= SHALLOW:
            others += [other for other in near if self.target.shapes[other].numel() > value.numel()][
                :_NEAREST
            ]
        guesses = self.guesser.guesses(node, value, others, standing.starts)
        if (
            best := min(guesses, key=lambda guess: guess.error, default=None)
        ) and best.error <= 2 * standing.tolerance:
            true = best.layout(self.target[best.node])
            if distance(value[best.crop], true) <= standing.tolerance:
                return best.node, _like(value, true, best.crop)
        for other in same[:_ANCHORS] if value.is_floating_point() else ():
            is_alike = (whole := self.target[other]).is_floating_point() and whole.numel() == value.numel()
            if is_alike and distance(value, true := by_rank(value)(whole)) <= TIGHT:
                return other, _like(value, true)
        return None

    def _lost_behind(self, ends: Sequence[fx.Node]) -> list[fx.Node]:
        return sorted({*ends, *filter(self._is_lost, reached(ends, self._is_lost))})

    def _mend_among(self, lost: Sequence[fx.Node], likely: Any = None) -> Parting | None:
        """The first of these nodes at which a value of the target's makes later values match again."""
        self._work = 0
        for node in (n for n in lost if n in self.own.shapes and n in self.own.fed and is_real(n)):
            if node in self.outputs and not any(map(self._is_lost, node.users)):
                return self._at_output(node)
            is_thorough = self._work < _MOST_WORK
            if not (is_thorough or (self._work < 2 * _MOST_WORK and op_class(op_of(node)) in PRODUCTS)):
                continue
            best: tuple[int, Guess] | None = None
            guesses = self._likeliest(node, _GUESSES if is_thorough else 1)
            for guess in sorted(guesses, key=lambda guess: place_of(viewed(guess.node)) != likely):
                healing, other = self._healing(node, guess), viewed(guess.node)
                # Any of the target's values gives another if both apply the same op to it next.
                if healing == _PARTLY and guess.error > _RELATED and not _is_same_op(viewed(node), other):
                    continue
                best = (healing, guess) if healing > (best[0] if best else _NOT) else best
                if healing == _WHOLLY or (healing and place_of(other) == likely):
                    break
            if best:
                return self._parting(node, best[1].node, best[1].layout, best[1].crop)
        return None

    def _likeliest(self, node: fx.Node, count: int) -> list[Guess]:
        """The closest values, and then the nearest in the graph, since a wrong one may be wholly unlike."""
        standing, value, shapes = self.standings[node], self.own[node], self.target.shapes
        sizes = {value[crop].numel() for crop in self.guesser.crops(value)}
        near = [
            other
            for other in self.index.near(standing.anchors)
            if shapes[other].numel() in sizes or (standing.starts and shapes[other].numel() > value.numel())
        ]
        guesses = list(self.guesser.guesses(node, value, near[: 2 * _NEAREST], standing.starts))

        def unlike(guess: Guess) -> tuple[bool, bool, bool]:
            is_elsewhere = info(guess.node).module != info(node).module
            return guess.node in standing.anchors, not _is_same_op(node, guess.node), is_elsewhere

        closest = sorted(guesses, key=lambda guess: guess.error)[:count]
        parallel = sorted(guesses, key=lambda guess: -abs(guess.cosine))[:1]
        return list(dict.fromkeys([*closest, *parallel, *sorted(guesses, key=unlike)[: 3 * count]]))

    def _healing(self, start: fx.Node, guess: Guess) -> int:
        """How far values match with this one put in: past a layer's weights, past a telling op, or not."""
        other = guess.node
        changed = {start: _like(self.own[start], guess.layout(self.target[other]), guess.crop)}
        known = ChainMap({start: Standing(MATCHED, (other,), self.standings[start].starts)}, self.standings)
        passed, pending, best, misses = {start: _NOT}, sorted(filter(self._is_lost, start.users)), _NOT, 0
        while pending and len(changed) < _TRIAL_STEPS and misses < _MISSES:
            if (node := heapq.heappop(pending)) in changed:
                continue
            self._work += 1
            try:
                changed[node] = self.own.computed(node, changed)
            except OpError:
                return _NOT
            own = (
                _WHOLLY
                if self.has_weights(node) or node in self.outputs
                else _PARTLY * self._is_telling(node)
            )
            passed[node] = max(own, *(passed.get(source, _NOT) for source in node.all_input_nodes))
            if passed[node] and (computes(node) or node in self.outputs or self._is_cut(node)):
                known[node], changed[node] = self._examine(node, changed[node], known)
                misses += computes(node) and known[node].status == LOST
            else:
                known[node] = self._inherited(node, known)
                known[node] = replace(known[node], tolerance=self.standings[node].tolerance)
            is_news = known[node].status == MATCHED and (other not in known[node].anchors or own == _WHOLLY)
            if is_news and (best := max(best, passed[node])) == _WHOLLY:
                break
            for user in filter(self._is_lost, node.users) if known[node].depth < 2 else ():
                heapq.heappush(pending, user)
        return best

    def _is_telling(self, node: fx.Node) -> bool:
        """Whether a match after it is evidence. Sound code may move a scale across a linear op."""
        if not computes(node):
            return False
        name, fed = family(op_of(node)), self.own.fed.intersection(node.all_input_nodes)
        return (name in ("add", "sub") and len(fed) > 1) or (
            name not in _LINEAR and op_class(op_of(node)) != "matmul"
        )

    def _at_output(self, node: fx.Node) -> Parting:
        return self._parting(node, self.outputs[node], lambda tensor: tensor)

    def _parting(self, node: fx.Node, other: fx.Node, layout: Layout, crop: Crop = ()) -> Parting:
        behind = reached([node], lambda n: self.standings[n].status != MATCHED or n not in self.own.fed)
        error = distance(self.own[node][crop], layout(self.target[other]))
        return Parting(node, other, layout, crop, self.standings[node], error, (*sorted(behind), node))

    def _mend(self, parting: Parting) -> None:
        node, store = parting.node, self.own.store
        self._seen[place_of(node)] = place_of(viewed(parting.counterpart)), self._places_behind(node)
        store[node, "unmended"] = self.own[node]
        store[node] = _like(self.own[node], self.wanted(parting), parting.crop)
        self.standings[node] = Standing(MATCHED, (parting.counterpart,), parting.standing.starts)
        self.partings.append(parting)
        for later in filter(self._is_lost, reached([node], self._is_lost, "users")):
            del self.standings[later]


def _is_same_op(node: fx.Node, other: fx.Node) -> bool:
    return is_op(other) and op_class(op_of(other)) == op_class(op_of(node))


def _like(own: Tensor, true: Tensor, crop: Crop = ()) -> Tensor:
    return put_in(own.to(wide_dtype(own.dtype)), true, crop)


def _starts(part: Tensor, whole: Tensor, likely: tuple[float, ...]) -> tuple[float, ...]:
    """Where a slice begins in the whole, going by its largest element. A repeated token has several."""
    if part.dim() != whole.dim() or part.numel() >= whole.numel() or part.is_complex() or whole.is_complex():
        return ()
    values, others = plain(part)[0], plain(whole)[0]
    own, gaps = np.unravel_index(int(values.argmax()), part.shape), (others - values.max()).abs()

    def starts(place: list[int]) -> tuple[float, ...]:
        dims = zip(own, place, part.shape, whole.shape, strict=True)
        return tuple(
            float(at - first) / most for first, at, size, most in dims if size < most and at >= first
        )

    places = (gaps <= gaps.min() + EXACT * values.max().abs()).nonzero()[:_NEAREST].tolist()
    return max(map(starts, places), key=lambda found: set(found) <= set(likely))
