"""A policy as plain records: explained for one op, or flattened into one file."""

from dataclasses import dataclass, replace
from typing import Any

import tomlkit

from numerics.policy.lookup import Policy
from numerics.policy.rules import Origin, Rule, Site
from numerics.policy.schema import SCHEMA, SETTINGS


@dataclass(frozen=True)
class Setting:
    """One value that a policy gives an op, and where it comes from."""

    role: str
    key: str
    value: Any
    origin: Origin | None
    overruled: tuple[Origin, ...]
    """Weaker rules that set the same key."""


@dataclass(frozen=True)
class Explanation:
    """All that a policy says of one op in one dtype."""

    op: str
    op_class: str | None
    dtype: str
    tolerance: str
    settings: tuple[Setting, ...]


def explain(policy: Policy, site: Site) -> Explanation:
    """Every setting that holds at `site`, with the rule that decided it and those that lost."""
    settings = []
    for role in SETTINGS:
        rules = policy.matching(role, site)
        for key, decision in policy.decide(role, site).items():
            lost = tuple(r.origin for r in rules if key in r.settings and r.origin != decision.origin)
            settings.append(Setting(role, key, decision.value, decision.origin, lost))
    for rule in policy.rules:
        held = frozenset(rule.conditions())
        if held and rule.rank(replace(site, conditions=held), policy.class_of(site.op)):
            role = f"{rule.role}, if {' and '.join(rule.conditions())}"
            settings += [Setting(role, key, value, rule.origin, ()) for key, value in rule.settings.items()]
    tolerance = str(policy.tolerance_at(site))
    return Explanation(site.op, policy.class_of(site.op), site.dtype, tolerance, tuple(settings))


def rule_table(rule: Rule) -> dict[str, Any]:
    """A rule as it would stand in a file."""
    selectors = {
        key: list(values) if len(values) > 1 else values[0] for key, values in rule.selectors.items()
    }
    return {"role": rule.role, **selectors, **rule.settings}


def to_toml(description: str, extends: str, rules: list[dict[str, Any]]) -> str:
    """The text of a new policy file."""
    content = {"schema": SCHEMA, "description": description, "extends": extends}
    return tomlkit.dumps({**content, "rule": rules} if rules else content)
