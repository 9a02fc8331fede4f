"""Every case of every family, for tools that run them without pytest."""

import importlib
from pathlib import Path

from .cases import Case, check_unique


def families() -> dict[str, list[Case]]:
    names = sorted(path.stem for path in Path(__file__).parent.glob("test_*.py"))
    found = {
        name.removeprefix("test_"): importlib.import_module(f".{name}", __package__).CASES for name in names
    }
    check_unique(case for cases in found.values() for case in cases)
    return found


def all_cases() -> list[Case]:
    return [case for cases in families().values() for case in cases]


def core_cases() -> list[Case]:
    """The small ones, which need no optional package."""
    return [case for case in all_cases() if not case.heavy]
