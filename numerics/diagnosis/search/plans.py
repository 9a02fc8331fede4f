"""A plan is a set of mends to a program, each of which is one `apply` rule."""

import glob
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from numerics.model.program.nodes import info, op_of
from numerics.policy.lookup import Policy
from numerics.policy.rules import Origin, Rule
from numerics.policy.schema import SELECTORS

EAGER = "eager"


@dataclass(frozen=True, order=True)
class FixRule:
    """One `apply` rule. It names an op as a re-export will, or with no op, a module's own code."""

    module: str
    op: str
    occurrence: int
    action: str
    """A dtype to compute in, or `eager`."""
    node: str = ""
    """The name of an ONNX node, which is all that the rule then says. Such mends sort along the graph."""

    @classmethod
    def of(cls, node: fx.Node, action: str) -> "FixRule":
        if origin := info(node).onnx:
            return cls(info(node).module, "node", origin.place, action, origin.name)
        return cls(info(node).module, ".".join(op_of(node).split(".")[:2]), info(node).occurrence, action)

    @classmethod
    def of_module(cls, module: str, action: str) -> "FixRule":
        return cls(module, "", 0, action)

    def table(self) -> dict[str, Any]:
        """The rule as it stands in a file."""
        where = {"op": self.op, "occurrence": self.occurrence} if self.op else {"children": False}
        what = {"eager": True} if self.action == EAGER else {"compute": self.action}
        if self.node:
            return {"role": "apply", "node": glob.escape(self.node), **what}
        return {"role": "apply", "module": self.module, **where, **what}


Plan = frozenset[FixRule]


def rules_for(nodes: Iterable[fx.Node], action: str) -> Plan:
    return frozenset(FixRule.of(node, action) for node in nodes if info(node).occurrence >= 0)


def with_plan(policy: Policy, plan: Plan) -> Policy:
    layer = len(policy.files)
    rules = []
    for index, rule in enumerate(sorted(plan)):
        table = rule.table()
        selectors = {key: (value,) for key, value in table.items() if key in SELECTORS}
        settings: dict[str, Any] = {key: table[key] for key in ("eager", "compute") if key in table}
        rules.append(Rule("apply", selectors, settings, Origin("the fix", 0, f"rule {index + 1}"), layer))
    return replace(policy, rules=(*policy.rules, *rules))
