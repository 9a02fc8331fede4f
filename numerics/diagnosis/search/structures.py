"""What a model repeats: the same op of the same line, in each of its blocks or on each turn of a loop."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from typing import Any

from numerics.diagnosis.names import pattern
from numerics.diagnosis.search.plans import EAGER, FixRule, Plan
from numerics.model.program.nodes import NodeInfo, info, is_op
from numerics.model.program.program import Program

_SHARE = 1 / 3
"""A fault in this share of a structure's members, and in two at least, is one of the structure."""


class Structures:
    """Groups a program's fix rules by the structure that they repeat in."""

    def __init__(self, program: Program) -> None:
        self._keys: dict[FixRule, Hashable] = {}
        """In the order of the graph. These mends have no action."""
        runs: dict[str, tuple[Hashable, Counter[str]]] = {}
        nodes: dict[Hashable, dict[str, int]] = {}
        for node in filter(is_op, program.nodes):
            details, rule, stack = info(node), FixRule.of(node, ""), node.meta.get("nn_module_stack") or {}
            kinds = dict(stack.values())
            self._keys |= {FixRule.of_module(name, ""): (pattern(name), kind) for name, kind in kinds.items()}
            if details.onnx:
                self._keys.setdefault(rule, _node_key(details, rule, nodes))
                continue
            visit = details.file, details.line, tuple(stack)
            if runs.get(rule.module, (None,))[0] != visit:
                runs[rule.module] = visit, Counter()
            (counts := runs[rule.module][1])[rule.op] += 1
            place = pattern(rule.module), kinds.get(rule.module), details.file, details.line
            self._keys[rule] = (*place, rule.op, counts[rule.op])
        self._order = {rule: index for index, rule in enumerate(self._keys)}
        self._members: dict[Hashable, list[FixRule]] = {}
        self._uses: dict[tuple[str, str], list[FixRule]] = {}
        for rule, key in self._keys.items():
            self._members.setdefault(key, []).append(rule)
            self._uses.setdefault((rule.module, rule.op), []).append(rule)

    def units(self, rules_for: Iterable[FixRule]) -> list[list[FixRule]]:
        """The mends along the graph, with those of one structure together."""
        found: dict[Hashable, list[FixRule]] = {}
        for rule in sorted(rules_for, key=lambda other: (self._order.get(_place(other), -1), other)):
            found.setdefault((self._key(rule), rule.action), []).append(rule)
        return list(found.values())

    def members(self, rule: FixRule) -> Plan:
        places = self._members.get(self._key(rule), [rule])
        return Plan(replace(place, action=rule.action) for place in places)

    def is_widespread(self, unit: Collection[FixRule]) -> bool:
        """A wrong kernel goes by its shapes and not by the data, so its neighbours need not follow it."""
        if len(unit) < 2 or (first := next(iter(unit))).action == EAGER:
            return False
        return len(unit) >= _SHARE * len(self.members(first))

    def spread(self, plan: Plan) -> Plan:
        """The plan with the whole of each structure that it is widespread in."""
        return plan.union(*(self.members(unit[0]) for unit in self.units(plan) if self.is_widespread(unit)))

    def for_any_length(self, plan: Plan) -> Plan:
        """An occurrence names one turn of a loop. Where every turn is mended, so is every use of that op."""
        return plan.union(*(self._all_uses(rule) for rule in self._looping(plan)))

    def tables(self, plan: Plan) -> list[dict[str, Any]]:
        """The plan as rules, with one for each structure."""
        looping = {other for other in self._looping(plan) if self._all_uses(other) <= plan}
        rules: dict[Hashable, tuple[dict[str, Any], dict[str, None]]] = {}
        for rule in sorted(looping):
            table = {**rule.table(), "children": False}
            del table["occurrence"]
            rules.setdefault((pattern(rule.module), rule.op, rule.action), (table, {}))[1][rule.module] = None
        for unit in self.units(plan.difference(*map(self._all_uses, looping))):
            if unit[0].node:
                escaped = [other.table()["node"] for other in unit]
                rules[unit[0]] = unit[0].table() | ({"node": escaped} if len(unit) > 1 else {}), {}
                continue
            for rule in unit:
                key = (self._key(rule), rule.occurrence, rule.action) if rule.action != EAGER else rule
                rules.setdefault(key, (rule.table(), {}))[1][rule.module] = None
        return [table | ({"module": [*names]} if len(names) > 1 else {}) for table, names in rules.values()]

    def _looping(self, plan: Plan) -> list[FixRule]:
        """A mend for each module that runs one line many times, and has all of them mended."""
        found: list[FixRule] = []
        for unit in (group for group in self.units(plan) if group[0].action != EAGER):
            turns = Counter(member.module for member in self.members(unit[0]))
            mended = Counter(rule.module for rule in unit)
            found += {e.module: e for e in unit if mended[e.module] == turns[e.module] > 1}.values()
        return found

    def _all_uses(self, rule: FixRule) -> Plan:
        return Plan(replace(other, action=rule.action) for other in self._uses[rule.module, rule.op])

    def _key(self, rule: FixRule) -> Hashable:
        return self._keys.get(_place(rule), _place(rule))


def _node_key(details: NodeInfo, rule: FixRule, seen: dict[Hashable, dict[str, int]]) -> Hashable:
    """An ONNX node is like the one that has its type and its place in a like module. `seen` counts them."""
    assert details.onnx
    kind = details.file, details.line, details.onnx.op_type
    places = seen.setdefault((rule.module, kind), {})
    return pattern(rule.module), kind, places.setdefault(rule.node, len(places))


def _place(rule: FixRule) -> FixRule:
    return replace(rule, action="")
