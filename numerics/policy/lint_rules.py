"""The names and default severities of the lint rules.

They are read from the text of the rules' files. Importing the rules would import torch, and a second
list would make a new rule a change to two files.
"""

import functools
import re
from pathlib import Path

from numerics._errors import NumericsError, unknown

SEVERITIES = ("off", "note", "warning", "error")
"""Mildest first."""

_FOLDER = Path(__file__).parents[1] / "linting" / "rules"
_DEFAULT = re.compile(r"""\bseverity\s*=\s*["'](off|note|warning|error)["']""", re.IGNORECASE)


@functools.cache
def default_severities() -> dict[str, str]:
    """Each lint rule, by name, with its severity where no policy sets one."""
    return {
        path.stem.replace("_", "-"): found[1]
        for path in sorted(_FOLDER.glob("[!_]*.py"))
        if (found := _DEFAULT.search(path.read_text(encoding="utf-8")))
    }


def lint_rule_name(spelling: str) -> str:
    name = spelling.strip().lower().replace("_", "-")
    if name not in default_severities():
        raise NumericsError(unknown("lint rule", spelling, default_severities()))
    return name
