"""Reading what people save, and writing so that no half-written file is left."""

import codecs
import contextlib
import errno
import os
import tomllib
from pathlib import Path
from typing import Any

from numerics._errors import NumericsError
from numerics._toml import tidied

MAX_TOML_BYTES = 4 * 2**20


def shipped(folder: str) -> Path:
    """A data folder: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def decode(data: bytes) -> str:
    """Text from UTF-8, UTF-16, UTF-32 or Windows-1252 bytes, with any line ending."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> tuple[dict[str, Any], str]:
    """The parsed file and its text."""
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
        _check_writable(path)
    except (OSError, RuntimeError) as error:  # A name that is too long, or a loop of links.
        cause = error.strerror if isinstance(error, OSError) else error
        raise NumericsError(f"cannot write {path}: {cause}. Choose another path.") from None


def _check_writable(path: Path) -> None:
    if path.is_dir():
        problem = "it is a folder"
    elif not path.parent.is_dir():
        problem = f"the folder {path.parent} does not exist"
    elif not os.access(path if path.exists() else path.parent, os.W_OK):
        problem = "permission denied"
    else:
        if not _is_stream(path):
            scratch = _scratch(path)
            try:
                _write(scratch, b"\n", path)
            finally:
                scratch.unlink(missing_ok=True)
        return
    raise NumericsError(f"cannot write {path}: {problem}. Choose another path.")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content`, or leave it as it was."""
    data = content.encode() if isinstance(content, str) else content
    if _is_stream(path):
        _write(path, data, path)
        return
    scratch = _scratch(path)
    try:
        if not _linked_whole(scratch, data):
            _write(scratch, data, path)
        scratch.replace(path.resolve())
    finally:
        scratch.unlink(missing_ok=True)


def _linked_whole(path: Path, data: bytes) -> bool:
    """On Linux a file can stay nameless until it is whole, so that even a killed writer leaves no part."""
    with contextlib.suppress(AttributeError, OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        stack.callback(os.close, file := os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666))
        nameless = Path(f"/proc/self/fd/{file}")
        nameless.write_bytes(data)
        os.link(nameless, path.name, dst_dir_fd=folder)
        return True
    return False


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, which must be written and not replaced."""
    return path.exists() and (not path.is_file() or path.parts[1:2] == ("dev",))


def _scratch(path: Path) -> Path:
    return path.resolve().with_name(f".numerics-{os.urandom(6).hex()}.tmp")


def _write(path: Path, data: bytes, shown: Path) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        remedy = "Free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise NumericsError(f"cannot write {shown}: {error.strerror}. {remedy} another path.") from None
