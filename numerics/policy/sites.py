"""The uses of ops at which two policies may decide differently."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numerics._support.formats.floats import FLOATS
from numerics.policy.lookup import Policy
from numerics.policy.ops import every_op, lineage, op_class
from numerics.policy.patterns import telling_names
from numerics.policy.rules import Rule, Site

DTYPES = (*FLOATS, "int64")
"""A rule that names no dtype selects integer ops too."""
_UNKNOWN_OP = "library.op.default"


@dataclass(frozen=True)
class _Pair:
    """The rules of each policy that are still in play."""

    before: Sequence[Rule]
    after: Sequence[Rule]

    def __iter__(self) -> Iterator[Rule]:
        return itertools.chain(self.before, self.after)

    def changed(self) -> list[Rule]:
        """The rules outside the start and the end that both share. Among the rest, the same one wins."""
        first, second = (
            [(r.selectors, r.settings, r.layer) for r in side] for side in (self.before, self.after)
        )
        start = _shared_length(first, second)
        end = _shared_length(first[start:][::-1], second[start:][::-1])
        return [*self.before[start : len(first) - end], *self.after[start : len(second) - end]]

    def split(
        self, values: Iterable[Any], selects: Callable[[Rule, Any], bool]
    ) -> Iterator[tuple[Any, "_Pair"]]:
        """Each value that a changed rule selects, with all the rules that select it."""
        changed = self.changed()
        for value in values:
            if any(selects(rule, value) for rule in changed):
                sides = (
                    [rule for rule in side if selects(rule, value)] for side in (self.before, self.after)
                )
                if (pair := _Pair(*sides)).changed():
                    yield value, pair


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    )


def telling_sites(before: Policy, after: Policy, role: str) -> Iterator[tuple[Site, Policy, Policy]]:
    """A site for each set of uses that the rules of one role can tell apart, with each policy cut down to it.

    Raises `TooIntricateError` where the patterns overlap in too many ways.
    """
    whole = _Pair(*([rule for rule in side.rules if rule.role == role] for side in (before, after)))
    # Under a role of their own, so that they give classes and decide nothing else.
    reclassing = [
        [replace(rule, role="") for rule in side.rules if "treat_as" in rule.settings]
        for side in (before, after)
    ]
    classes = functools.cache(lambda op: (before.class_of(op), after.class_of(op)))
    named = frozenset(op for rule in (*reclassing[0], *reclassing[1]) for op in rule.selectors["op"])

    def has_op(rule: Rule, op: str) -> bool:
        chosen = rule.selectors
        by_class = "class" not in chosen or any(kind in chosen["class"] for kind in classes(op))
        return by_class and ("op" not in chosen or any(name in chosen["op"] for name in lineage(op)))

    for place, in_module in _by_place(whole):
        for op, for_op in in_module.split(telling_ops(named | _values(in_module, "op")), has_op):
            for backend, pair in for_op.split(_backends(for_op), Rule.selects_backend):
                first, second = (
                    replace(policy, rules=(*rules, *classing))
                    for policy, rules, classing in zip(
                        (before, after), (pair.before, pair.after), reclassing, strict=True
                    )
                )
                held: set[frozenset[str]] = {frozenset(rule.conditions()) for rule in pair} | {frozenset()}
                for occurrence, conditions, dtype in itertools.product(
                    [None, *sorted(_values(pair, "occurrence"))],
                    sorted({a | b for a in held for b in held}, key=sorted),
                    DTYPES,
                ):
                    site = Site(op, dtype, backend, occurrence=occurrence, conditions=conditions, **place)
                    yield site, first, second


@functools.lru_cache(maxsize=256)
def telling_ops(named: frozenset[str]) -> list[str]:
    """One op for each way of being selected by these names and by class."""
    kinds: dict[object, str] = {}
    for op in (*sorted(named), *every_op(), _UNKNOWN_OP):
        places = tuple(name if name in named else None for name in lineage(op))
        kinds.setdefault((op_class(op), any(places) and places), op)
    return list(kinds.values())


def _values(rules: Iterable[Rule], selector: str) -> frozenset[Any]:
    return frozenset(value for rule in rules for value in rule.selectors.get(selector, ()))


def _names(pair: _Pair, selector: str, reach: Callable[[str], str]) -> list[str | None]:
    changed, every = (
        {form for pattern in _values(rules, selector) for form in (pattern, reach(pattern))}
        for rules in (pair.changed(), pair)
    )
    return [None, *sorted(telling_names(changed, every))]


def _by_place(pair: _Pair) -> Iterator[tuple[dict[str, str | None], _Pair]]:
    def by_name(pair: _Pair, key: str) -> Iterator[tuple[str | None, _Pair]]:
        return pair.split(_names(pair, key, str), lambda rule, name: rule.selects_name(key, name))

    for module, in_module in _by_module(pair):
        for node, in_node in by_name(in_module, "node"):
            for op_type, rest in by_name(in_node, "op_type"):
                yield {"module": module, "node": node, "op_type": op_type}, rest


def _by_module(pair: _Pair) -> Iterator[tuple[str | None, _Pair]]:
    sides = _ModuleIndex(pair.before), _ModuleIndex(pair.after)
    for module in _names(pair, "module", lambda pattern: f"{pattern}.*" if pattern else "*"):
        if (inside := _Pair(*(side.selecting(module) for side in sides))).changed():
            yield module, inside


class _ModuleIndex:
    """A generated policy may name thousands of modules, so rules without wildcards are found by name."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._places: dict[str, list[int]] = defaultdict(list)
        for place, rule in enumerate(rules):
            for pattern in rule.selectors.get("module", [""]):
                self._places["" if set(pattern) & set("*?[") else pattern].append(place)

    def selecting(self, module: str | None) -> list[Rule]:
        parts = (module or "").split(".")
        owners = (".".join(parts[:count]) for count in range(len(parts) + 1))
        places = sorted({place for owner in owners for place in self._places.get(owner, ())})
        return [self._rules[place] for place in places if self._rules[place].selects_module(module)]


def _backends(pair: _Pair) -> list[str | None]:
    return _names(pair, "backend", lambda pattern: f"*/{pattern}")
