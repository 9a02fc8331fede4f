"""Reading what people save, and writing so that no half-written file is left."""

import contextlib
import errno
import io
import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numerics._support.errors import NumericsError
from numerics._support.ledger import note_read
from numerics._support.toml_text import tidied

MAX_TOML_BYTES = 4 * 2**20
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "latin-1")


def package_data(folder: str) -> Path:
    """A data folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def decode(data: bytes) -> str:
    """Text from bytes in any form of Unicode or a Windows code page, with any line ending."""
    from bs4.dammit import UnicodeDammit  # The pytest plugin loads this module in every run.

    if not data:  # It would log that some characters could not be decoded.
        return ""
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), *_CODE_PAGES]).unicode_markup
    return io.StringIO(text, newline=None).read().lstrip("\ufeff")


def read_toml(path: Path) -> tuple[dict[str, Any], str]:
    """The parsed file and its text."""
    note_read(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise NumericsError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(data) > MAX_TOML_BYTES:
        raise NumericsError(f"{path}: larger than the limit of {MAX_TOML_BYTES >> 20} MiB. Check the path.")
    text = tidied(decode(data), path)
    try:
        return tomllib.loads(text), text
    except ValueError as error:
        raise NumericsError(f"{path}: not valid TOML: {error}. Correct the syntax there.") from None


def check_writable(path: Path) -> None:
    """Refuse an output path now, so that long work is not lost on it later."""
    try:
        if path.is_dir():
            raise RuntimeError("it is a folder")
        if not path.parent.is_dir():
            raise RuntimeError(f"the folder {path.parent} does not exist")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise RuntimeError("permission denied")
        if not is_stream(path):
            with _scratch(path) as scratch:
                _write(scratch, b"\n", path)
    except (OSError, RuntimeError) as error:  # Also for a name that is too long, or a loop of links.
        cause = error.strerror if isinstance(error, OSError) else error
        raise NumericsError(f"cannot write {path}: {cause}. Choose another path.") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content`, or leave it as it was."""
    data = content.encode() if isinstance(content, str) else content
    if is_stream(path):
        _write(path, data, path)
        return
    with replacing(path) as scratch:
        _write(scratch, data, path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`."""
    with _scratch(path) as scratch:
        yield scratch
        scratch.replace(path.resolve())


def is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, which must be written and not replaced."""
    return path.exists() and (not path.is_file() or path.parts[1:2] == ("dev",))


@contextlib.contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """A free name beside `path`, under which nothing is left."""
    scratch = path.resolve().with_name(f".numerics-{os.urandom(6).hex()}.tmp")
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def _write(path: Path, data: bytes, shown: Path) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        remedy = "Free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise NumericsError(f"cannot write {shown}: {error.strerror}. {remedy} another path.") from None
