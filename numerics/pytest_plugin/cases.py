"""Naming a case so that it is the same on every backend."""

import re
from dataclasses import dataclass

import pytest

from numerics._support.errors import NumericsError
from numerics._support.files import package_data
from numerics._support.formats.floats import float_name


@dataclass(frozen=True)
class SuiteCase:
    """What the mark `numerics_case` says."""

    name: str
    dtype: str
    op: str | None = None


def suite_case(item: pytest.Item) -> SuiteCase | None:
    mark = item.get_closest_marker("numerics_case")
    if mark is None:
        return None
    try:
        given = SuiteCase(*mark.args, **mark.kwargs)
    except TypeError:
        raise NumericsError(
            "a case's mark has wrong arguments. Write numerics_case(name, dtype, op=None)."
        ) from None
    name = str(given.name)
    return SuiteCase(name, float_name(given.dtype), str(given.op or name.partition("/")[0]))


def backend_of(item: pytest.Item) -> str | None:
    name = getattr(getattr(item, "callspec", None), "params", {}).get("numerics_backend")
    return None if name is None else str(name)


def is_callable(item: pytest.Item) -> bool:
    return item.path.parent.resolve() == package_data("suites").resolve()


def case_of(item: pytest.Item, backend: str) -> str:
    """The test's id without its backend. That of a shipped case does not depend on where pytest runs."""
    nodeid = item.nodeid
    if is_callable(item):
        nodeid = f"suites/{item.path.name}::{nodeid.partition('::')[2]}"
    return split_id(nodeid, (backend,))[0]


def split_id(nodeid: str, backends: tuple[str, ...]) -> tuple[str, str | None]:
    """A test's id without its backend, and that backend."""
    test, bracket, parameters = nodeid.partition("[")
    for backend in sorted(backends, key=len, reverse=True) if bracket else ():
        shown = re.escape(backend.encode("unicode_escape").decode())
        rest, found = re.subn(rf"(^|-){shown}(-|$)", lambda m: m[1] and m[2], parameters[:-1], count=1)
        if found:
            return (f"{test}[{rest}]" if rest else test), backend
    return nodeid, None
