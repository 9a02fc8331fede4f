"""The files that one command or call reads and writes, so that none is both, and each output is named."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from numerics._support.errors import NumericsError

REMEDY = "Write to another file"
PathLike = str | os.PathLike[str]


@dataclass
class _Ledger:
    outputs: dict[str, str] = field(default_factory=dict)
    """The name of the kind of each, by its real path."""
    read: set[str] = field(default_factory=set)
    written: list[str] = field(default_factory=list)


_LEDGER: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextlib.contextmanager
def guarding_files() -> Iterator[None]:
    """The extent of one command or call."""
    token = _LEDGER.set(_Ledger())
    try:
        yield
    finally:
        _LEDGER.reset(token)


def _ledger() -> _Ledger:
    return _LEDGER.get() or _Ledger()


def note_read(*paths: PathLike) -> None:
    """Every reader tells of its files. Raises if one is an output."""
    for path in filter(os.path.isfile, paths):
        _ledger().read.add(os.path.realpath(path))
        _refuse_if_both(path)


def note_output(path: PathLike, kind: str) -> None:
    """Raises if the file is an input, or another output."""
    if _ledger().outputs.setdefault(os.path.realpath(path), kind) != kind:
        raise NumericsError(f"{path} is named for two outputs. {REMEDY}.")
    _refuse_if_both(path)


def _refuse_if_both(path: PathLike) -> None:
    ledger, real = _ledger(), os.path.realpath(path)
    if real in ledger.read and real in ledger.outputs:
        raise NumericsError(f"{path} is one of the inputs, and writing would replace it. {REMEDY}.")


def note_written(path: PathLike) -> None:
    _ledger().written.append(os.fspath(path))


def take_written() -> list[str]:
    """The files written since the last call, for the caller to name."""
    ledger = _ledger()
    written, ledger.written = ledger.written, []
    return list(dict.fromkeys(written))
