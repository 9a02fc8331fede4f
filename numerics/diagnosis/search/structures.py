"""What a model repeats: the same op of the same line, in each of its blocks or on each turn of a loop."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from typing import Any

from numerics.diagnosis.names import pattern
from numerics.diagnosis.search.plans import EAGER, Mend, Plan
from numerics.model.program.nodes import NodeInfo, info, is_op
from numerics.model.program.program import Program

_SHARE = 1 / 3
"""A fault in this share of a structure's members, and in two at least, is one of the structure."""


class Structures:
    def __init__(self, program: Program) -> None:
        self._keys: dict[Mend, Hashable] = {}
        """In the order of the graph. These mends have no action."""
        runs: dict[str, tuple[Hashable, Counter[str]]] = {}
        nodes: dict[Hashable, dict[str, int]] = {}
        for node in filter(is_op, program.nodes):
            details, mend, stack = info(node), Mend.of(node, ""), node.meta.get("nn_module_stack") or {}
            kinds = dict(stack.values())
            self._keys |= {Mend.of_module(name, ""): (pattern(name), kind) for name, kind in kinds.items()}
            if details.onnx:
                self._keys.setdefault(mend, _node_key(details, mend, nodes))
                continue
            visit = details.file, details.line, tuple(stack)
            if runs.get(mend.module, (None,))[0] != visit:
                runs[mend.module] = visit, Counter()
            (counts := runs[mend.module][1])[mend.op] += 1
            place = pattern(mend.module), kinds.get(mend.module), details.file, details.line
            self._keys[mend] = (*place, mend.op, counts[mend.op])
        self._order = {mend: index for index, mend in enumerate(self._keys)}
        self._members: dict[Hashable, list[Mend]] = {}
        self._uses: dict[tuple[str, str], list[Mend]] = {}
        for mend, key in self._keys.items():
            self._members.setdefault(key, []).append(mend)
            self._uses.setdefault((mend.module, mend.op), []).append(mend)

    def units(self, mends: Iterable[Mend]) -> list[list[Mend]]:
        """The mends along the graph, with those of one structure together."""
        found: dict[Hashable, list[Mend]] = {}
        for mend in sorted(mends, key=lambda each: (self._order.get(_place(each), -1), each)):
            found.setdefault((self._key(mend), mend.action), []).append(mend)
        return list(found.values())

    def members(self, mend: Mend) -> Plan:
        places = self._members.get(self._key(mend), [mend])
        return Plan(replace(each, action=mend.action) for each in places)

    def is_widespread(self, unit: Collection[Mend]) -> bool:
        """A wrong kernel goes by its shapes and not by the data, so its neighbours need not follow it."""
        if len(unit) < 2 or (first := next(iter(unit))).action == EAGER:
            return False
        return len(unit) >= _SHARE * len(self.members(first))

    def spread(self, plan: Plan) -> Plan:
        """The plan with the whole of each structure that it is widespread in."""
        return plan.union(*(self.members(unit[0]) for unit in self.units(plan) if self.is_widespread(unit)))

    def for_any_length(self, plan: Plan) -> Plan:
        """An occurrence names one turn of a loop. Where every turn is mended, so is every use of that op."""
        return plan.union(*(self._all_uses(mend) for mend in self._looping(plan)))

    def tables(self, plan: Plan) -> list[dict[str, Any]]:
        """The plan as rules, with one for each structure."""
        looping = {each for each in self._looping(plan) if self._all_uses(each) <= plan}
        rules: dict[Hashable, tuple[dict[str, Any], dict[str, None]]] = {}
        for mend in sorted(looping):
            table = {**mend.table(), "children": False}
            del table["occurrence"]
            rules.setdefault((pattern(mend.module), mend.op, mend.action), (table, {}))[1][mend.module] = None
        for unit in self.units(plan.difference(*map(self._all_uses, looping))):
            if unit[0].node:
                escaped = [each.table()["node"] for each in unit]
                rules[unit[0]] = unit[0].table() | ({"node": escaped} if len(unit) > 1 else {}), {}
                continue
            for mend in unit:
                key = (self._key(mend), mend.occurrence, mend.action) if mend.action != EAGER else mend
                rules.setdefault(key, (mend.table(), {}))[1][mend.module] = None
        return [table | ({"module": [*names]} if len(names) > 1 else {}) for table, names in rules.values()]

    def _looping(self, plan: Plan) -> list[Mend]:
        """A mend for each module that runs one line many times, and has all of them mended."""
        found: list[Mend] = []
        for unit in (each for each in self.units(plan) if each[0].action != EAGER):
            turns = Counter(each.module for each in self.members(unit[0]))
            mended = Counter(each.module for each in unit)
            found += {e.module: e for e in unit if mended[e.module] == turns[e.module] > 1}.values()
        return found

    def _all_uses(self, mend: Mend) -> Plan:
        return Plan(replace(each, action=mend.action) for each in self._uses[mend.module, mend.op])

    def _key(self, mend: Mend) -> Hashable:
        return self._keys.get(_place(mend), _place(mend))


def _node_key(details: NodeInfo, mend: Mend, seen: dict[Hashable, dict[str, int]]) -> Hashable:
    """An ONNX node is like the one that has its type and its place in a like module. `seen` counts them."""
    assert details.onnx
    kind = details.file, details.line, details.onnx.op_type
    places = seen.setdefault((mend.module, kind), {})
    return pattern(mend.module), kind, places.setdefault(mend.node, len(places))


def _place(mend: Mend) -> Mend:
    return replace(mend, action="")
