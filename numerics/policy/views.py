"""A policy as plain records: explained for one op, flattened into one file, or set against another."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import tomlkit

from numerics._formats import FLOATS
from numerics.policy.lookup import Decisions, Policy
from numerics.policy.ops import CLASSES, classified_ops
from numerics.policy.rules import Origin, Rule, Site
from numerics.policy.schema import SCHEMA, SETTINGS


@dataclass(frozen=True)
class Setting:
    role: str
    key: str
    value: Any
    origin: Origin | None
    overruled: tuple[Origin, ...]
    """Weaker rules that set the same key."""


@dataclass(frozen=True)
class Explanation:
    op: str
    op_class: str | None
    dtype: str
    tolerance: str
    settings: tuple[Setting, ...]


@dataclass(frozen=True)
class Change:
    """One setting that two policies decide differently. None stands for "not set"."""

    where: str
    key: str
    before: Any
    after: Any
    origin: Origin | None


def explain(policy: Policy, site: Site) -> Explanation:
    """Every setting that holds at `site`, with the rule that decided it and those that lost."""
    settings = []
    for role in SETTINGS:
        rules = policy.matching(role, site)
        for key, decision in policy.decide(role, site).items():
            lost = tuple(r.origin for r in rules if key in r.settings and r.origin != decision.origin)
            settings.append(Setting(role, key, decision.value, decision.origin, lost))
    for rule in policy.rules:
        held = frozenset(_conditions(rule))
        if held and rule.rank(replace(site, conditions=held), policy.class_of(site.op)):
            role = f"{rule.role}, if {' and '.join(_conditions(rule))}"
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


def diff(before: Policy, after: Policy) -> list[Change]:
    """What the two decide differently. A rule that was only moved or reworded is no change."""
    changes = [
        Change(f"[{key.rpartition('.')[0]}]", key.rpartition(".")[2], *values)
        for key, values in _differences(before.tables, after.tables)
    ]
    rules = (*before.rules, *after.rules)
    found: dict[tuple[Any, ...], list[Site]] = {}
    for site in _telling_sites(rules):
        for role in SETTINGS:
            for key, values in _differences(before.decide(role, site), after.decide(role, site)):
                found.setdefault((key if role == "require" else f"{key} ({role})", *values), []).append(site)
    for (key, old, new, origin), sites in found.items():
        rule = next(rule for rule in rules if rule.origin == origin)
        dtypes = sorted({site.dtype for site in sites})
        partly = (
            f" (in {', '.join(dtypes)})" if set(dtypes) != set(rule.selectors.get("dtype", FLOATS)) else ""
        )
        changes.append(Change(rule.describe() + partly, key, old, new, origin))
    return changes


def _differences(before: Decisions, after: Decisions) -> Iterator[tuple[str, tuple[Any, Any, Origin | None]]]:
    for key in dict.fromkeys((*before, *after)):
        old, new = (side[key].value if key in side else None for side in (before, after))
        if old != new:
            changed = after.get(key) or before[key]
            # Where a rule was removed and an inherited one shows through, the removed rule is the change.
            if key in before and any(d.origin == changed.origin for d in before.values()):
                changed = before[key]
            yield key, (old, new, changed.origin)


def _telling_sites(rules: tuple[Rule, ...]) -> Iterator[Site]:
    """At least one site for each set of uses that the rules can tell apart."""
    ops = sorted({op for rule in rules for op in rule.selectors.get("op", ())})
    ops += [op for kind in CLASSES for op in [each for each in classified_ops(kind) if each not in ops][:1]]
    backends = [None, *sorted({name for rule in rules for name in rule.selectors.get("backend", ())})]
    places = {(op, None, None) for op in ops}
    for rule in rules:
        chosen = rule.selectors
        for module in chosen.get("module", ()):
            places.update(
                (op, module, n) for op in chosen.get("op", ops) for n in chosen.get("occurrence", [None])
            )
    conditions = sorted({frozenset(_conditions(rule)) for rule in rules} | {frozenset()}, key=sorted)
    for (op, module, occurrence), backend, held in itertools.product(
        sorted(places, key=str), backends, conditions
    ):
        yield from (Site(op, dtype, backend, module, occurrence, held) for dtype in FLOATS)


def _conditions(rule: Rule) -> tuple[str, ...]:
    return *rule.selectors.get("when", ()), *rule.selectors.get("choice", ())
