"""What one policy decides differently from another, and which of that is a loosening."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from numerics._support.formats.floats import FLOATS
from numerics.policy.lookup import Decisions, Policy
from numerics.policy.loosening import LOOSER, TIGHTER, UNORDERED, rule_effect, table_effect
from numerics.policy.ops import lineage
from numerics.policy.patterns import TooIntricateError
from numerics.policy.rules import Origin
from numerics.policy.schema import SETTINGS
from numerics.policy.sites import telling_ops, telling_sites
from numerics.policy.suppressions import Suppression


@dataclass(frozen=True)
class Difference:
    """One setting that two policies decide differently. None stands for "not set"."""

    where: str
    key: str
    before: Any
    after: Any
    origin: Origin | None
    effect: str
    """`loosens`, `tightens`, `may loosen` or `no effect`."""
    loosens: bool = field(init=False)
    """Whether something that was refused may now pass."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "loosens", self.effect in (LOOSER, UNORDERED))


def diff(before: Policy, after: Policy) -> list[Difference]:
    """A rule that was only moved or reworded is no change."""
    changes = [*_table_changes(before, after), *_class_changes(before, after)]
    for role in SETTINGS:
        try:
            changes += _rule_changes(before, after, role)
        except TooIntricateError:
            where = "patterns that overlap in too many ways to compare"
            changes.append(Difference(where, f"{role} rules", None, None, None, UNORDERED))
    return [*changes, *_suppression_changes(before, after), *_waiver_changes(before, after)]


def _differences(before: Decisions, after: Decisions) -> Iterator[tuple[str, Any, Any, Origin | None]]:
    for key in dict.fromkeys((*before, *after)):
        old, new = (side[key].value if key in side else None for side in (before, after))
        if old != new:
            changed = after.get(key) or before[key]
            # Where a rule was removed and an inherited one shows through, the removed rule is the change.
            if key in before and any(d.origin == changed.origin for d in before.values()):
                changed = before[key]
            yield key, old, new, changed.origin


def _table_changes(before: Policy, after: Policy) -> Iterator[Difference]:
    for name, old, new, origin in _differences(before.tables, after.tables):
        table, _, key = name.rpartition(".")
        values = old, new
        if table == "lint.severity":
            values = (
                (before.severity(key).value, old is not None),
                (after.severity(key).value, new is not None),
            )
        yield Difference(f"[{table}]", key, old, new, origin, table_effect(name, *values))


def _class_changes(before: Policy, after: Policy) -> Iterator[Difference]:
    """Another class has another error model, and other rules."""
    rules = [rule for side in (after, before) for rule in side.rules[::-1] if "treat_as" in rule.settings]
    found: dict[Difference, None] = {}
    for op in telling_ops(frozenset(op for rule in rules for op in rule.selectors["op"])) if rules else ():
        if (old := before.class_of(op)) != (new := after.class_of(op)):
            rule = next(rule for rule in rules if set(lineage(op)) & set(rule.selectors["op"]))
            found[Difference(rule.describe(), "treat_as", old, new, rule.origin, UNORDERED)] = None
    yield from found


def _rule_changes(before: Policy, after: Policy, role: str) -> list[Difference]:
    found: dict[tuple[Any, ...], set[str]] = {}
    for site, first, second in telling_sites(before, after, role):
        decided = first.decide(role, site), second.decide(role, site)
        for key, *values in _differences(*decided):
            if key != "treat_as":
                effect = rule_effect(role, key, site.dtype, *decided)
                found.setdefault((key, *values, effect), set()).add(site.dtype)
    rules = {rule.origin: rule for rule in (*before.rules, *after.rules)}
    changes = []
    for (key, old, new, origin, effect), dtypes in found.items():
        rule = rules[origin]
        shown = sorted(dtypes & set(FLOATS)) or ["integers"]
        partly = f" (in {', '.join(shown)})" if set(shown) != set(rule.selectors.get("dtype", FLOATS)) else ""
        label = key if role == "require" else f"{key} ({role})"
        changes.append(Difference(rule.describe() + partly, label, old, new, origin, effect))
    return changes


def _suppression_changes(before: Policy, after: Policy) -> Iterator[Difference]:
    for suppression in after.suppressions:
        if not any(_includes(other, suppression) for other in before.suppressions):
            yield Difference(
                suppression.describe(), "suppression", None, suppression.reason, suppression.origin, LOOSER
            )
    for suppression in before.suppressions:
        if not any(_includes(other, suppression) for other in after.suppressions):
            yield Difference(
                suppression.describe(), "suppression", suppression.reason, None, suppression.origin, TIGHTER
            )


def _waiver_changes(before: Policy, after: Policy) -> Iterator[Difference]:
    for waiver in after.waivers:
        if not any(other.includes(waiver) for other in before.waivers):
            yield Difference(waiver.describe(), "waiver", None, waiver.reason, waiver.origin, LOOSER)
    for waiver in before.waivers:
        if not any(other.includes(waiver) for other in after.waivers):
            yield Difference(waiver.describe(), "waiver", waiver.reason, None, waiver.origin, TIGHTER)


def _includes(wide: Suppression, narrow: Suppression) -> bool:
    return all(
        key in narrow.selectors and set(narrow.selectors[key]) <= set(values)
        for key, values in wide.selectors.items()
    )
