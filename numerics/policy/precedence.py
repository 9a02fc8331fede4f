"""Rules that can never win their precedence."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from numerics._support.formats.floats import FLOATS
from numerics.policy.arithmetic import Arithmetic
from numerics.policy.lookup import Policy
from numerics.policy.rules import Origin, Rule, Site
from numerics.policy.schema import OVERRIDES, SETTINGS
from numerics.policy.sites import telling_sites

_FACTORS = ("output_factor", "sum_factor")
_UNSAID = asdict(Arithmetic())


@dataclass(frozen=True)
class Outranked:
    """Settings of one rule that decide nothing."""

    origin: Origin
    keys: tuple[str, ...]
    by: tuple[Origin, ...]
    """The rules that win. There are none where the rule selects no op."""

    def __str__(self) -> str:
        if not self.by:
            return f'{self.origin}: no op has both its "class" and its "op". Remove one of the two.'
        winners = ", ".join(map(str, self.by[:3])) + (" and more" if self.by[3:] else "")
        return (
            f"{self.origin}: its {', '.join(self.keys)} can never win, being outranked by {winners}. "
            "Remove it, or make it the more specific rule."
        )


def outranked(policy: Policy) -> list[Outranked]:
    """Among the rules of the file itself, since it may well replace those that it inherits.

    Raises `TooIntricateError` where the patterns overlap in too many ways.
    """
    contests: dict[tuple[Origin, str], _Contest] = defaultdict(_Contest)

    def hold(among: Policy, role: str, site: Site) -> None:
        rules = among.matching(role, site)
        for key, winner in _winners(among, rules, site):
            for rule in rules:
                if key in rule.settings:
                    contests[rule.origin, key].add(rule, key, winner, rules)

    own = [rule for rule in policy.rules if rule.layer == len(policy.files) - 1]
    for rule in own:  # This clears nearly all, and a fix may hold thousands.
        hold(policy, rule.role, _plainest_site(rule))
    doubted = {r.origin for r in own if not all(contests[r.origin, key].is_won for key in _keys(r))}
    others = replace(policy, rules=tuple(rule for rule in policy.rules if rule.origin not in doubted))
    for role in SETTINGS:
        for site, _, near in telling_sites(others, policy, role):
            if role == "require" or site.dtype in FLOATS:
                hold(near, role, site)
    found = []
    for rule in own:
        if lost := [key for key in _keys(rule) if contests[rule.origin, key].is_lost]:
            winners = {origin for key in lost for origin in contests[rule.origin, key].lost_to}
            found.append(Outranked(rule.origin, tuple(lost), tuple(sorted(winners, key=lambda o: o.line))))
    return found


def _keys(rule: Rule) -> list[str]:
    """A `model` rule that gives only its evidence says that the op is modelled."""
    return [key for key in rule.settings if key not in ("evidence", "source")] or ["evidence"]


def _plainest_site(rule: Rule) -> Site:
    first = {key: values[0] for key, values in rule.selectors.items() if key in Site.__dataclass_fields__}
    unnamed = Site("aten.add.Tensor", "float32", conditions=frozenset(rule.conditions()))
    return replace(unnamed, **first)


def _winners(policy: Policy, rules: list[Rule], site: Site) -> Iterator[tuple[str, Rule]]:
    """For each setting that one of `rules` has, the rule that decides it or displaces it."""
    by_origin: dict[Origin | None, Rule] = {rule.origin: rule for rule in rules}
    for key in {key for rule in rules for key in rule.settings}:
        if key == "treat_as":  # The last one holds, however it names the op.
            yield key, next(rule for rule in policy.rules[::-1] if key in rule.settings and rule in rules)
            continue
        decided = policy.decide(rules[0].role, site)
        rivals = (*OVERRIDES, key) if key in _FACTORS else (key, *OVERRIDES, *_FACTORS)
        yield key, next(by_origin[decided[rival].origin] for rival in rivals if rival in decided)


class _Contest:
    """How one setting of one rule fares at the sites that the rule selects."""

    def __init__(self) -> None:
        self.lost_to: set[Origin] = set()
        self.is_won = False
        """No further site could make it lost."""
        self._wins = self._is_crossed = False

    def add(self, rule: Rule, key: str, winner: Rule, rules: list[Rule]) -> None:
        value = rule.settings[key]
        if winner is rule:
            weaker = (other.settings[key] for other in rules if other is not rule and key in other.settings)
            self._wins = True
            self.is_won |= not rule.conditions() or value != next(weaker, _UNSAID.get(key))
        else:
            self.lost_to.add(winner.origin)
            refines = set(rule.conditions()) <= set(winner.conditions())
            self._is_crossed |= not refines and winner.settings.get(key) != value

    @property
    def is_lost(self) -> bool:
        """An exception has lost too if it wins only where the rule that it excepts from is off anyway."""
        return not self.is_won and (self._is_crossed or not self._wins)
