"""Opening a recording, which is a folder or a zip archive of one."""

import functools
import hashlib
import io
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from numerics._support.errors import NumericsError, summarize
from numerics.runners.recording.entries import (
    E,
    Entry,
    NewerError,
    RandomTensors,
    RecordedRun,
    UnreadableError,
    decode,
)

PREFIX = "replay:"
_FOLDERS = (RecordedRun.folder, RandomTensors.folder)
_MEMBER = re.compile(rf"(?:[^/]+/)?((?:{'|'.join(_FOLDERS)})/[^/]+)")
_MAKE_ONE = "Make one with `numerics compare --record DIR` or `pytest --numerics-record DIR`."


class Recording:
    """The entries of one recording, by backend."""

    def __init__(self, path: Path, sizes: dict[str, int], read: Callable[[str], bytes]) -> None:
        self.path, self._sizes, self._read = path, sizes, read
        self.runs: dict[str, list[RecordedRun]] = defaultdict(list)
        """By backend."""
        for run in self._entries(RecordedRun):
            self.runs[run.backend].append(run)
        self.drawn = self._entries(RandomTensors)
        if not self.runs:
            raise NumericsError(f"{path} holds no recording. {_MAKE_ONE}")

    def _entries(self, kind: type[E]) -> list[E]:
        names = (name for name in self._sizes if re.fullmatch(rf"{kind.folder}/[^.].*\.json", name))
        return [self._entry(kind, name) for name in sorted(names)]

    def _entry(self, kind: type[E], name: str) -> E:
        try:
            entry = decode(kind, self._content(name))
        except NewerError as error:
            raise NumericsError(
                f"the recording {self.path} is too new: {name} {error}. Upgrade torch-numerics."
            ) from None
        except UnreadableError as error:
            raise self._damaged(name, str(error)) from None
        if entry.data and (size := self._sizes.get(_data_name(entry))) != entry.data.size:
            problem = "is missing" if size is None else f"has {size:,} of its {entry.data.size:,} bytes"
            raise self._damaged(_data_name(entry), problem)
        return entry

    def data(self, entry: Entry) -> bytes | None:
        if entry.data is None:
            return None
        content = self._content(_data_name(entry))
        if hashlib.sha256(content).hexdigest() != entry.data.sha256:
            raise self._damaged(_data_name(entry), "does not match its checksum")
        return content

    def _content(self, name: str) -> bytes:
        try:
            return self._read(name)
        except Exception as error:  # A spoilt archive raises almost anything.
            raise self._damaged(name, f"cannot be read ({summarize(error, 160)})") from None

    def _damaged(self, name: str, problem: str) -> NumericsError:
        return NumericsError(
            f"the recording {self.path} is damaged: {name} {problem}. Copy it again, or record it again."
        )


def _data_name(entry: Entry) -> str:
    assert entry.data is not None
    return f"{entry.folder}/{entry.data.file}"


def open_recording(path: Path) -> Recording:
    try:
        if not path.exists():
            raise NumericsError(f"there is no recording at {path}. Check the path. {_MAKE_ONE}")
        watched = [file.stat() for file in (path, *(path / name for name in _FOLDERS)) if file.exists()]
        return _opened(path, path.resolve(), tuple((entry.st_mtime_ns, entry.st_size) for entry in watched))
    except OSError as error:
        raise NumericsError(f"the recording {path} cannot be read: {error.strerror}. Check it.") from None


@functools.lru_cache(maxsize=8)
def _opened(shown: Path, path: Path, _stamps: object) -> Recording:
    if path.is_dir():
        found = (
            (name, entry) for name in _FOLDERS if (path / name).is_dir() for entry in os.scandir(path / name)
        )
        sizes = {f"{name}/{entry.name}": entry.stat().st_size for name, entry in found}
        return Recording(shown, sizes, lambda name: (path / name).read_bytes())
    content = path.read_bytes()
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except Exception:
        raise NumericsError(
            f"{shown} is not a recording, or is one that was cut short: it is neither a folder nor a whole "
            "zip archive. Check the path, or copy it again."
        ) from None
    members = {match[1]: info for info in archive.infolist() if (match := _MEMBER.fullmatch(info.filename))}
    sizes = {name: member.file_size for name, member in members.items()}
    return Recording(shown, sizes, lambda name: archive.read(members[name]))


def split_spec(spec: str) -> tuple[Path, str | None]:
    """`DIR` or `DIR@BACKEND`. Both a folder's and a backend's name may hold an @ of their own."""
    if not spec:
        raise NumericsError("replay: names no recording. Write it as replay:DIR.")
    parts = spec.split("@")
    for count in range(len(parts), 0, -1):
        if (name := "@".join(parts[:count])) and os.path.exists(path := os.path.expanduser(name)):
            return Path(path), "@".join(parts[count:]) or None
    return Path(spec), None


def is_replay(backend: str) -> bool:
    return backend.lower().startswith(PREFIX)


def spelled_out(backends: Iterable[str], anchor: Callable[[str], str] = str) -> list[str]:
    """The names, with one for each backend of a recording that holds several. `anchor` places a name."""
    names = []
    for name in backends:
        path, chosen = split_spec(anchor(name)[len(PREFIX) :]) if is_replay(name) else (None, None)
        held = sorted(open_recording(path).runs) if path and not chosen else []
        names += [f"{name}@{text}" for text in held] if len(held) > 1 else [name]
    return names
