"""A policy for a whole program, as it holds for one of the program's modules."""

import glob
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace

from numerics.policy.lookup import Policy
from numerics.policy.rules import Rule


@dataclass(frozen=True)
class ScopedPolicy(Policy):
    """A policy whose rules name modules as one component does, and so not as its files do."""


def joined(scope: str, path: str) -> str:
    """The program's name for a part of the module that it calls `scope`."""
    return ".".join(filter(None, (scope, path)))


def scoped(policy: Policy, scope: str, paths: Collection[str]) -> Policy:
    """The policy with its rules naming `paths`, the parts of the module `scope`, as that module does.

    A rule for other modules is left out.
    """
    if not scope:
        return policy
    return _with_rules(policy, filter(None, (_scoped(rule, scope, paths) for rule in policy.rules)))


def in_scope_of(base: Policy, extension: Policy) -> Policy:
    """A file that extends `base`, with the inherited rules in the scope that `base` has."""
    if not isinstance(base, ScopedPolicy):
        return extension
    own = (rule for rule in extension.rules if rule.layer == len(extension.files) - 1)
    return _with_rules(extension, (*base.rules, *own))


def _with_rules(policy: Policy, rules: Iterable[Rule]) -> ScopedPolicy:
    values = {field.name: getattr(policy, field.name) for field in fields(policy) if field.init}
    return replace(ScopedPolicy(**values), rules=tuple(rules))


def _scoped(rule: Rule, scope: str, paths: Collection[str]) -> Rule | None:
    if "module" not in rule.selectors:
        return rule
    is_exact = "occurrence" in rule.selectors
    own = rule if is_exact else replace(rule, selectors={**rule.selectors, "children": (False,)})
    named = [path for path in paths if (own if path else rule).selects_module(joined(scope, path))]
    modules = tuple(named if is_exact else map(glob.escape, named))
    return replace(rule, selectors={**rule.selectors, "module": modules}) if named else None
