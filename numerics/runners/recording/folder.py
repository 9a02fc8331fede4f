"""Writing entries into a recording's folder."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from numerics._support.errors import NumericsError, counted
from numerics._support.files import check_writable, write_atomically
from numerics.runners.recording.entries import Files, RecordedRun
from numerics.runners.recording.reader import PREFIX, is_replay, split_spec

Sink = Callable[[Files], None]


class Folder:
    """Entries are files of their own, so that processes can add them side by side."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.runs: set[str] = set()
        """The files of the runs that were saved."""
        self._shown = path

    @classmethod
    def checked(cls, path: Path, backends: Sequence[str]) -> "Folder":
        """Refuse now what would fail after the long work."""
        replayed = [split_spec(name[len(PREFIX) :])[0].resolve() for name in backends if is_replay(name)]
        if len(replayed) == len(backends):
            raise NumericsError("there is nothing to record, as every backend is a replay. Name a real one.")
        if path.resolve() in replayed:
            raise NumericsError(f"{path} is being replayed. Record into another folder.")
        folder = cls(path)
        check_writable(folder._made(RecordedRun.folder) / "entry.json")
        return folder

    def save(self, files: Files) -> None:
        """Add an entry, or replace the one of the same name."""
        *_, last = paths = [self.path / name for name in files]
        folder, name = self._made(last.parent.name), last.stem
        replaces = last.exists()
        for path, content in zip(paths, files.values(), strict=True):
            write_atomically(path, content)
        for old in os.listdir(folder) if replaces else ():
            if old.startswith(f"{name}.") and folder / old not in paths:
                (folder / old).unlink(missing_ok=True)
        if folder.name == RecordedRun.folder:
            self.runs.add(name)

    def _made(self, name: str) -> Path:
        try:
            (self.path / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = "it is a file" if self.path.is_file() else error.strerror
            raise NumericsError(
                f"cannot record into {self._shown}: {cause}. Choose another folder."
            ) from None
        return self.path / name

    def summary(self) -> str:
        if not self.runs:
            return f"nothing was recorded in {self._shown}, as no backend ran a model"
        count = counted(len(self.runs), "run")
        return f"recorded {count} in {self._shown}: use it as the backend {PREFIX}{self._shown}"
