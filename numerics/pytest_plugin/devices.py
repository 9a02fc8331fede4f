"""What a test's source says about the device that it is meant for."""

import ast
import functools
import linecache
import os
import re
from pathlib import Path

import pytest

from numerics.pytest_plugin import internals

_MAY_PLACE = re.compile(r"device|\.to\(", re.IGNORECASE)


@functools.cache
def mentions_device(file: Path) -> bool:
    return any(map(_MAY_PLACE.search, linecache.getlines(str(file))))


def likely_places(item: pytest.Item) -> bool:
    """Only a guess, which picks the rerun to try first."""
    code = getattr(getattr(item, "function", None), "__code__", None)
    names = (*getattr(item, "fixturenames", ()), *(code.co_names if code else ()))
    return any(name.lower() in ("to", "device", "torch_device") for name in names)


def is_beside(test: Path, file: str) -> bool:
    return os.path.dirname(file) == str(test.parent) or os.path.basename(file) == "conftest.py"


def shared_device(item: pytest.Item) -> str | None:
    """The name by which its whole suite picks a device: one that its file imports, or a fixture from outside.

    None if there is no such name, or the test asks for that fixture.
    """
    if "device" in getattr(item, "fixturenames", ()):
        return None
    module = getattr(item, "module", None)
    if module is None or item.path.suffix != ".py":
        return None
    if any(other.func.__module__ != module.__name__ for other in internals.fixtures_named("device", item)):
        return "device"
    return next((name for name in _imported_devices(item.path) if str(vars(module).get(name)) == "cpu"), None)


@functools.cache
def _imported_devices(file: Path) -> list[str]:
    statements = ast.parse("".join(linecache.getlines(str(file)))).body
    imports = [
        name for statement in statements if isinstance(statement, ast.ImportFrom) for name in statement.names
    ]
    return [name for value in imports if "device" in (name := value.asname or value.name).lower()]
