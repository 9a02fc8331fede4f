"""The rules, found by importing each file in `rules/`."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from numerics.linting import rules
from numerics.linting.records import LintRule
from numerics.policy.catalog.lint_rules import DEFAULT_SEVERITIES

if TYPE_CHECKING:
    from numerics.linting.scope import Hit, Scope

Check = Callable[["Scope"], Iterator["Hit"]]

_registered: dict[str, LintRule] = {}


def rule(name: str) -> Callable[[Check], Check]:
    """Register a check. Its docstring is a summary, then paragraphs that include Why, Instead and Allow."""

    def register(check: Check) -> Check:
        summary, _, description = inspect.cleandoc(check.__doc__ or name).partition("\n\n")
        _registered[name] = LintRule(
            name, DEFAULT_SEVERITIES[name], " ".join(summary.split()), description, check
        )
        return check

    return register


@functools.cache
def all_rules() -> dict[str, LintRule]:
    for module in pkgutil.iter_modules(rules.__path__):
        importlib.import_module(f"{rules.__name__}.{module.name}")
    return dict(sorted(_registered.items()))
