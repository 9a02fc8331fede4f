"""Which op of a parting is to blame, and what it does otherwise than the target."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError
from numerics._support.formats.floats import name_of
from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import OpOverload
from numerics.diagnosis.locate.parting import edits, relations
from numerics.diagnosis.locate.parting.index import is_real
from numerics.diagnosis.locate.parting.layouts import EXACT, Layout, alike, distance, figures, plain
from numerics.diagnosis.locate.parting.relations import Relation, relation
from numerics.diagnosis.locate.parting.values import ancestors, is_view
from numerics.diagnosis.locate.parting.walk import LOST, MATCHED, SHALLOW, TIGHT, Parting, Walk, place_of
from numerics.diagnosis.locate.suspects import computes, origins
from numerics.model.program.nodes import info, is_op, op_of
from numerics.policy.ops import family, op_class
from numerics.runners.sessions.traced import OPAQUE

DIVERGENCE, WEIGHT, NAN = "first_divergence", "wrong_weight", "makes_nan"
MISSING = "missing_op"
LARGE_REGION = 80
"""Among more nodes than this, only the first ones are tried."""
_FIT_STEPS = 8
_MOST_SWAPS = 200
_Gap = tuple[fx.Node, fx.Node]


@dataclass(frozen=True)
class Difference:
    """What is said of one parting."""

    node: fx.Node
    """The candidate's op."""
    cause: str
    text: str
    counterpart: fx.Node
    gap: _Gap | None = None
    """Where `counterpart` is missing after `node`: the op that follows, and the target's value for `node`."""
    is_pinned: bool = True
    """Whether a trial singled this op out of those around it."""


_Test = Callable[[], Difference | None]


class Explainer:
    """Tries changes on the ops between a parting and the last matched values."""

    def __init__(self, walk: Walk, parting: Parting) -> None:
        self._walk, self._own, self._target, self._parting = walk, walk.own, walk.target, parting
        self._wanted, self._tolerance = walk.wanted(parting), max(parting.standing.tolerance, TIGHT)
        self._region, self._limit = parting.region, min(self._tolerance, parting.error / 4)
        self._given, fed = walk.given(parting), [n for n in self._region[:-1] if n in walk.own.fed]
        self._last = [node for node in fed if walk.standings[node].status == MATCHED]
        self._inner = [node for node in self._region if node not in self._last]
        self._ops = [node for node in self._inner if isinstance(node.target, OpOverload)][:LARGE_REGION]
        self._anchors = {anchor for node in self._last for anchor in walk.standings[node].anchors}
        self._theirs = self._behind(parting.counterpart)
        fed = [n for n in self._theirs if computes(n) and n not in self._anchors and n in self._target.fed]
        # A mask or a residual stream is behind it too, and was computed elsewhere.
        self._lacking = list(filter(computes, _following(self._anchors, self._theirs))) or fed

    def _behind(self, other: fx.Node) -> list[fx.Node]:
        """The target's nodes from the last matched ones up to this one."""
        is_last = self._anchors.__contains__
        return [other] if is_last(other) else sorted(ancestors(other, is_last, LARGE_REGION))

    def explained(self, hint: int | None) -> tuple[Difference, int]:
        """Also gives the number of the test that held. As the `hint` for a like parting, that saves time."""
        tests = [] if hint == -1 else list(self._tests())
        for number in dict.fromkeys([*([hint] if hint in range(len(tests)) else []), *range(len(tests))]):
            with contextlib.suppress(OpError):
                if found := tests[number]():  # type: ignore[index]
                    return found, number  # type: ignore[return-value]
        return self._described(self._parting.node, self._parting.counterpart, self._given, self._wanted), -1

    def _tests(self) -> Iterator[_Test]:
        yield self._nan_birth
        yield self._narrow_cast
        if len(self._region) > 4 * LARGE_REGION:
            return
        swaps = list(itertools.islice(self._swaps(), _MOST_SWAPS))
        yield from (functools.partial(self._swapped, *swap) for swap in swaps if swap[0].op == "get_attr")
        yield from (functools.partial(self._transposed, n) for n in self._inner if n.op == "get_attr")
        for node in self._ops:
            for change in edits.changes(self._own, node):
                yield functools.partial(self._changed, node, change)
        numbers = [(node, *entry) for node in self._ops for entry in edits.numbers_of(self._own, node)]
        known = edits.constants_in(
            self._target, [n for n in self._theirs if isinstance(n.target, OpOverload)]
        )
        yield from (functools.partial(self._refitted, known, *entry) for entry in numbers)
        yield from (functools.partial(self._swapped, *swap) for swap in swaps if swap[0].op != "get_attr")
        yield from (functools.partial(self._refitted, None, *entry) for entry in numbers)
        yield from (functools.partial(self._made_causal, n) for n in self._inner if n not in self._own.fed)
        yield from (functools.partial(self._dropped, node) for node in self._ops if computes(node))
        yield self._stops_short
        yield from (functools.partial(self._cut_wrongly, node) for node in self._last)
        for other in self._lacking:
            for change in edits.attention_faults(self._target, other):
                yield functools.partial(self._imitated, other, change)

    def _value(self, node: fx.Node) -> Any:
        return self._own.store[node, "unmended"] if node is self._parting.node else self._own[node]

    def _result(self, changed: Mapping[fx.Node, Any], edited: Mapping[fx.Node, edits.Edit]) -> Tensor:
        node, crop = self._parting.node, self._parting.crop
        return self._own.replayed(self._inner, changed, edited).get(node, self._value(node))[crop]

    def _mends(self, changed: Mapping[fx.Node, Any], edited: Mapping[fx.Node, edits.Edit]) -> bool:
        return distance(self._result(changed, edited), self._wanted) <= self._limit

    def _twins(self, node: fx.Node) -> list[fx.Node]:
        """The same op in each call of its line, as when a helper serves both queries and keys."""

        def key(other: fx.Node) -> tuple[Any, ...]:
            plain_arguments = fx.node.map_arg((other.args, other.kwargs), lambda _: None)
            return other.target, info(other).file, info(other).line, plain_arguments

        return [other for other in self._ops if key(other) == key(node)] if info(node).file else [node]

    def _found(self, node: fx.Node, cause: str, text: str, other: fx.Node | None = None) -> Difference:
        """Unless given, the counterpart is an op of its kind. A module of constants has one among those."""
        is_constant = not any(
            info(op).module == info(node).module for op in self._own.fed.intersection(self._ops)
        )
        constants = [n for n in self._theirs if is_op(n) and n not in self._target.fed] * is_constant
        others = itertools.chain(_of_the_kind([*constants, *self._lacking], [node]), self._lacking)
        return Difference(node, cause, text, other or next(others, self._parting.counterpart))

    def _nan_birth(self) -> Difference | None:
        def lost(value: Any) -> int:
            return sum(
                int((t.double().isnan() | t.double().isposinf()).sum())
                for t in tensors_in(value)
                if t.is_floating_point()
            )

        if lost(self._given) <= lost(self._wanted):
            return None
        for node in self._inner:
            if node.op == "get_attr" and (count := lost(self._own[node])):
                text = f"the weight {info(node).label or 'that it reads'} has {count:,} NaN or inf"
                return self._found(self._op_at(node), NAN, text)
            if is_op(node) and (count := lost(self._value(node))) and not lost(self._own.arguments(node, {})):
                zero = ", since it divides by zero" if family(op_of(node)) in ("div", "reciprocal") else ""
                text = f"it gives {count:,} NaN or inf from inputs that have none{zero}"
                return self._found(node, NAN, text)
        return None

    def _narrow_cast(self) -> Difference | None:
        casts = list(filter(self._walk.narrows, self._ops))
        if not casts or not self._mends({}, dict.fromkeys(casts, edits.DROPPED.edit)):
            return None
        text = f"it rounds to {name_of(info(casts[0]).dtypes[0])}, and without that the value is the target's"
        return self._found(casts[0], relations.CAST, text)

    def _changed(self, node: fx.Node, change: edits.Change) -> Difference | None:
        if any(
            self._mends({}, dict.fromkeys(nodes, change.edit)) for nodes in {(node,), (*self._twins(node),)}
        ):
            return self._found(node, change.cause, change.text)
        return None

    def _dropped(self, node: fx.Node) -> Difference | None:
        source = next(iter(node.all_input_nodes), None)
        if node not in self._own.shapes or self._own.shapes.get(source) != self._own.shapes[node]:  # type: ignore[arg-type]
            return None
        return self._changed(node, edits.DROPPED)

    def _is_given(self, value: Tensor) -> bool:
        """Whether that is the candidate's wrong value."""
        return distance(self._given, value) <= self._limit

    def _stops_short(self) -> Difference | None:
        """An output that is one of the target's earlier values."""
        node, shapes = self._parting.node, self._target.shapes
        earlier = [other for other in self._lacking if other is not self._parting.counterpart]
        for other in reversed(earlier) if node in self._walk.outputs else ():
            if shapes.get(other) == self._wanted.shape and self._is_given(self._target[other]):
                said, end = relation(self._given, self._wanted, self._tolerance), node.graph.output_node()
                return _missing(node, said, _following([other], self._theirs), (end, other))
        return None

    def _cut_wrongly(self, fused: fx.Node) -> Difference | None:
        """A fused value that is cut into parts of the right size, of which one is none of the target's."""
        parts, shapes = self._walk.standings[fused].anchors, self._own.shapes
        sizes = {self._target.shapes[part].numel() for part in parts} - {shapes[fused].numel()}
        for node in _following([fused], [n for n in self._inner if is_view(n)]) if len(parts) > 1 else ():
            is_part = node in shapes and shapes[node].numel() in sizes
            if is_part and len(self._walk.index.holding(self._value(node), parts)) != 1:
                cut = next(filter(is_op, ancestors(node, is_op, 1)))
                names = ", ".join(dict.fromkeys(info(part).module or "root module" for part in parts))
                text = f"it cuts a fused result in the wrong places: one part mixes the target's {names}"
                return Difference(cut, relations.LAYOUT, text, parts[0])
        return None

    def _imitated(self, other: fx.Node, change: edits.Change) -> Difference | None:
        """If the target gives the candidate's wrong value with this change to its attention."""
        values = self._target.replayed(self._theirs, {}, {other: change.edit})
        if not self._is_given(self._parting.layout(values[self._parting.counterpart])):
            return None
        ops = [n for n in self._ops if computes(n) and n in self._own.fed]
        kinds = ("attention", "softmax" if change.cause == relations.MASK else "matmul")
        blamed = next((n for n in ops if op_class(op_of(n)) in kinds), self._parting.node)
        return Difference(blamed, change.cause, change.text, other)

    def _transposed(self, node: fx.Node) -> Difference | None:
        shape = self._own.shapes.get(node, ())
        if len(shape) < 2 or shape[-1] != shape[-2] or not self._mends({node: self._own[node].mT}, {}):
            return None
        text = f"the weight {info(node).label or 'that it reads'} is the target's, transposed"
        return self._found(self._op_at(node), WEIGHT, text)

    def _made_causal(self, node: fx.Node) -> Difference | None:
        if (mask := edits.causal_mask(self._own[node])) is None or not self._mends({node: mask}, {}):
            return None
        said = relation(self._own[node], mask, TIGHT)
        return self._found(
            self._op_at(node), relations.MASK, f"what it has {said[1] if said else 'is another mask'}"
        )

    def _refitted(
        self, known: Sequence[float] | None, node: fx.Node, key: str, value: float, cause: str, word: str
    ) -> Difference | None:
        """With one of the target's own numbers in its place, or else with the one that fits best."""
        twins = self._twins(node)

        def edited(number: float) -> dict[fx.Node, edits.Edit]:
            return dict.fromkeys(twins, edits.with_argument(self._own, node, key, number))

        if known is None:
            known = [
                _fitted(
                    lambda number: plain(self._result({}, edited(number)))[0] - plain(self._wanted)[0], value
                )
            ]
        else:
            known = [*known, 0.0, 1.0, -value, abs(value) ** 0.5, value**2, 1 / (value or 1)]
        for number in known:
            if number != value and math.isfinite(number) and self._mends({}, edited(number)):
                if cause == relations.OFFSET and any(0 < small <= 1e-2 for small in (value, number)):
                    cause, word = edits.EPSILON, "epsilon"
                text = f"its {word} is {value:.6g}, and {number:.6g} gives the target's value"
                return self._found(node, cause, text)
        return None

    def _swaps(self) -> Iterator[tuple[fx.Node, fx.Node, Layout]]:
        """Each earlier value with each of the target's that might stand in its place."""
        ours, theirs = self._own.shapes, self._target.shapes
        for node in (node for node in self._region[:-1][:LARGE_REGION] if node in ours):
            for other in (n for n in self._theirs if n in theirs and is_real(n) == is_real(node)):
                is_weight = node.op == "get_attr"
                if (node in self._own.fed) != (other in self._target.fed) and is_real(node) and is_weight:
                    continue
                if is_weight and other.op == "get_attr" and ours[node].numel() > theirs[other].numel():
                    yield from (
                        (node, other, layout) for layout in _into_blocks(self._own[node], theirs[other])
                    )
                elif node in self._own.fed or other not in self._target.fed or not is_real(node):
                    layouts = self._walk.guesser.layouts(node, other, self._parting.standing.starts)
                    yield from (
                        (node, other, layout) for layout, *_ in dict.fromkeys([*layouts[:4], *layouts[-2:]])
                    )

    def _swapped(self, node: fx.Node, other: fx.Node, layout: Layout) -> Difference | None:
        own, true = self._own[node], layout(self._target[other])
        if (own.dtype == torch.bool) != (true.dtype == torch.bool) or not 0 < distance(own, true) < math.inf:
            return None
        if not self._mends({node: true.contiguous()}, {}):
            return None
        if node.op == "get_attr" and info(node).label:
            return self._of_a_weight(node, other, own, true)
        if node in self._last or (is_op(node) and self._walk.standings[node].status == MATCHED):
            return self._lacking_after(node, other, own, true)
        return self._described(node, other, own, true)

    def _of_a_weight(self, node: fx.Node, other: fx.Node, own: Tensor, true: Tensor) -> Difference:
        names = f"the weight {info(node).label}", info(other).label
        if own.numel() > (count := self._target.shapes[other].numel()) and own.dim():
            rows = count * len(own) // own.numel()
            start = int((own != true).reshape(len(own), -1).any(1).byte().argmax()) // rows * rows
            own, true = own[start : start + rows], true[start : start + rows]
            names = f"{names[0]}[{start}:{start + rows}]", names[1]
        said = relation(own, true, self._tolerance)
        unlike = f"is not the target's: they differ by a relative L2 of {distance(own, true):.3g}"
        cause, how = said or (WEIGHT, unlike)
        cause = cause if cause in (relations.MASK, relations.CAST) else WEIGHT
        text = f"{names[0]} {how}" + f" (held against {names[1]})" * bool(names[1])
        fed = (n for n in self._theirs if is_op(n) and n in self._target.fed)
        reader = next((n for n in fed if other in ancestors(n, computes, 4)), other)
        return Difference(self._op_at(node), cause, text, reader)

    def _op_at(self, node: fx.Node) -> fx.Node:
        """For a weight, the first op that brings it together with an input."""
        while not is_op(node) or (
            node not in self._own.fed and not computes(node) and node.users and _is_weight(node)
        ):
            if not (users := [user for user in self._inner if node in user.all_input_nodes]):
                break
            node = users[0]
        return node

    def _lacking_after(self, node: fx.Node, other: fx.Node, own: Tensor, true: Tensor) -> Difference:
        """The value is one of the target's, but not the one that is due here."""
        way, said = [node], relation(own, true, self._tolerance)
        while not (len(way) > 1 and computes(way[-1])) and way[-1] is not self._parting.node:
            way.append(next(user for user in self._inner if way[-1] in user.all_input_nodes))
        moves = [step for step in way[1:] if is_op(step) and not computes(step)]
        if alike(figures(own), figures(true), EXACT):
            cause, text = said or (relations.LAYOUT, "has the target's values in another order")
            return Difference(moves[-1] if moves else node, cause, f"its result {text}", other)
        anchors = self._walk.standings[node].anchors
        between = ancestors(other, anchors.__contains__, LARGE_REGION)
        reached = [anchor for anchor in anchors if anchor in between]
        steps = list(filter(is_op, _following(reached, sorted(between))))
        skipped = list(filter(computes, steps)) or steps
        if not skipped or (self._parting.standing.starts and not computes(skipped[0])):
            cause = relations.POSITION if self._parting.standing.starts else DIVERGENCE
            cause, text = said or (cause, "is the target's at another position or step")
            return Difference(node, cause, f"its result {text}", other)
        if any(_of_the_kind([node], skipped[:1])) and not any(_of_the_kind([node], anchors)):
            return self._found(node, DIVERGENCE, f"its result {_unlike(own, true)}", skipped[0])
        return _missing(node, said, skipped, (way[-1], reached[0]))

    def _is_mostly_right(self, node: fx.Node) -> bool:
        others = (n for n in _of_the_kind(self._lacking, [node]) if n in self._target.shapes)
        is_part = node in self._own.shapes and self._walk.standings[node].starts
        return bool(is_part) and any(self._walk.index.share(self._own[node], n) > 0.5 for n in others)

    def _described(self, node: fx.Node, other: fx.Node, own: Tensor, true: Tensor) -> Difference:
        """For the first value that is known to be wrong. The ops behind it are told apart by kind."""
        behind, standings = ancestors(node, self._last.__contains__, len(self._region)), self._walk.standings
        ops = sorted(filter(is_op, set(behind).intersection(self._inner)))
        lost = [n for n in filter(computes, ops) if n is self._parting.node or standings[n].status == LOST]
        # The rim of a tile is wrong from the first convolution on, and may be cut off.
        lost = [*itertools.dropwhile(self._is_mostly_right, lost[:-1]), *lost[-1:]]
        theirs = set(self._behind(other))
        # What went into a value from outside PyTorch is not in the trace.
        lacking = [] if node.meta.get(OPAQUE) else [n for n in self._lacking if n in theirs]
        # The same line of code should give the same values, even where they are constants.
        twins = {
            _line_of(n): n for n in (*reversed(self._target.program.nodes[:-1]), *lacking) if info(n).file
        }
        is_pinned = (
            len(set(map(place_of, lost))) < LARGE_REGION // 2 and self._parting.standing.depth <= SHALLOW
        )
        if len(lost) > 1 and (twin := twins.get(_line_of(lost[0]))):
            text = "the target runs this line too, and never has its result; from here on the value "
            return Difference(lost[0], DIVERGENCE, text + _unlike(own, true), twin, is_pinned=is_pinned)
        lost = [n for n in lost if n in self._own.fed] or lost
        blamed = next(_of_the_kind(lost, lacking[:1]), None) or next(
            iter(lost or ops[-1:]), self._op_at(node)
        )
        cause, text = relation(own, true, self._tolerance) or (DIVERGENCE, _unlike(own, true))
        subject = "its result" if len(lost) < 2 else f"the result of these {len(lost)} ops{_span(lost)}"
        text = f"{subject} {text}"
        if lacking and cause == DIVERGENCE and _kinds(lacking) != _kinds(lost):
            text += f"; it has {_kinds(lost) or 'nothing'} where the target has {_kinds(lacking)}"
            cause = edits.ACTIVATION if _kinds(lacking) in edits.ACTIVATIONS else cause
            text += ", so the activation differs" * (cause == edits.ACTIVATION)
        weights = [n for n in origins(blamed) if n.op == "get_attr" and info(n).label and is_real(n)]
        if foreign := ", ".join(str(info(n).label) for n in weights if self._walk.is_foreign(n)):
            text += f"; the target has no weight with the values of {foreign}"
        counterpart = next(_of_the_kind(lacking, [blamed]), next(iter(lacking), other))
        return replace(self._found(blamed, cause, text, counterpart), is_pinned=is_pinned)


def _following(starts: Collection[fx.Node], among: Sequence[fx.Node]) -> list[fx.Node]:
    """Of nodes that are in order, those that are computed from one of the starts."""
    reached = set(starts)
    for node in among:
        reached.update([] if reached.isdisjoint(node.all_input_nodes) else [node])
    return [node for node in among if node in reached and node not in starts]


def _missing(node: fx.Node, said: Relation | None, steps: list[fx.Node], gap: _Gap) -> Difference:
    (cause, text), skipped = said or (MISSING, "lacks a step"), list(filter(computes, steps)) or steps
    text = f"its result {text}; the target goes on with {_kinds(skipped)}"
    return Difference(node, cause, text, skipped[0], gap)


def _span(nodes: Sequence[fx.Node]) -> str:
    """Their lines, if they are several of one file."""
    lines = sorted({info(node).line or 0 for node in nodes})
    is_shown = len(lines) > 1 and len({info(node).file for node in nodes}) == 1
    return f", on lines {lines[0]} to {lines[-1]}," if is_shown else ""


def _line_of(node: fx.Node) -> tuple[str | None, int | None]:
    return info(node).file, info(node).line


def _is_weight(node: fx.Node) -> bool:
    return any(other.op == "get_attr" for other in ancestors(node, computes, 4))


def _kinds(nodes: Iterable[fx.Node]) -> str:
    return ", ".join(list(dict.fromkeys(family(op_of(node)) for node in nodes))[:6])


def _of_the_kind(nodes: Sequence[fx.Node], like: Sequence[fx.Node]) -> Iterator[fx.Node]:
    def kind(node: fx.Node) -> str | None:
        return family(op_of(node)) if op_class(op_of(node)) == "pointwise" else op_class(op_of(node))

    return (node for node in nodes if any(kind(node) == kind(other) for other in like))


def _unlike(own: Tensor, true: Tensor) -> str:
    (first, _), (second, _) = plain(own), plain(true)
    gap = (first - second).abs()
    count = int((gap > gap.max() / 1000).sum())
    part = f", in {count:,} of its {gap.numel():,} elements" if 0 < count < gap.numel() * 0.8 else ""
    return (
        f"is off by a relative L2 of {float(gap.norm() / second.norm()):.3g} on the target's own inputs{part}"
    )


def _into_blocks(fused: Tensor, part: torch.Size) -> Iterator[Layout]:
    """A weight in the place of each block of rows of a fused one."""
    rows, rest = divmod(part.numel() * len(fused), fused.numel())

    def put(start: int, tensor: Tensor) -> Tensor:
        return torch.cat([fused[:start], tensor.reshape(rows, *fused.shape[1:]), fused[start + rows :]])

    if not rest and fused.dim() == len(part) and len(fused) <= 8 * rows:
        yield from (functools.partial(put, start) for start in range(0, len(fused) - rows + 1, rows))


def _fitted(residual: Callable[[float], Tensor], start: float) -> float:
    """The number at which the residual is least, by Gauss-Newton steps that keep its sign."""
    number = start
    for _ in range(_FIT_STEPS):
        step = 1e-6 * (abs(number) or 1e-3)
        here = residual(number)
        slope = (residual(number + step) - here) / step
        move = -float((slope * here).sum() / slope.square().sum())
        if not abs(move) > 1e-9 * abs(number):
            break
        # A full step may overshoot by far, as when the number is a divisor.
        tried = (number + move / 2**halving for halving in range(8))
        number = next(
            (new for new in tried if new * number >= 0 and residual(new).norm() < here.norm()), number + move
        )
    return number
