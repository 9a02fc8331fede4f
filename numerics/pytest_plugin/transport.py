"""Rows travel as one JSON string on each test report, so serial and xdist runs take the same path."""

import json
from typing import Any

import pytest

_PENDING = pytest.StashKey[list[tuple[str, Any]]]()
_ATTRIBUTE = "numerics_rows"


def post(item: pytest.Item, kind: str, record: Any) -> None:
    """Send `record` with the test's next report, to be listed under the JSON key `kind`."""
    from numerics.reporting.documents import plain

    item.stash.setdefault(_PENDING, []).append((kind, plain(record)))


def attach(item: pytest.Item, report: pytest.TestReport) -> None:
    if pending := item.stash.get(_PENDING, None):
        setattr(report, _ATTRIBUTE, json.dumps([*rows_of(report), *pending], allow_nan=False))
        pending.clear()


def rows_of(report: pytest.TestReport) -> list[tuple[str, dict[str, Any]]]:
    return [(kind, row) for kind, row in json.loads(getattr(report, _ATTRIBUTE, "[]"))]
