"""Writing what the user asked for. It replaces only an earlier output of its kind, and never an input."""

import contextlib
from pathlib import Path

from numerics._support.errors import NumericsError
from numerics._support.files import check_writable, is_stream, write_atomically
from numerics._support.ledger import REMEDY, note_output, note_written
from numerics._support.output_kinds import Kind


def claim(path: Path, kind: Kind) -> None:
    """Refuse an output now, so that long work is not lost on it later."""
    check_writable(path)
    check_replaceable(path, kind)


def check_replaceable(path: Path, kind: Kind) -> None:
    """Raise unless there is nothing to lose at `path`."""
    if is_stream(path):
        return
    note_output(path, kind.name)
    if path.exists() and not _is_earlier(path, kind):
        raise NumericsError(
            f"{path} exists and is no earlier {kind.name}, so it is kept. {REMEDY}, or remove it first."
        )


def _is_earlier(path: Path, kind: Kind) -> bool:
    """An empty file counts, as `mktemp` makes one. An empty module does not, since Python reads it."""
    if not path.stat().st_size:
        return path.name not in ("__init__.py", "conftest.py")
    with contextlib.suppress(Exception):  # It may hold anything, and what cannot be parsed is not ours.
        return bool(kind.matches(path))
    return False


def write_output(path: Path, kind: Kind, content: str | bytes) -> None:
    check_replaceable(path, kind)
    write_atomically(path, content)
    if not is_stream(path):
        note_written(path)
