"""A recording's folder as one zip archive of limited size."""

import io
import json
import zipfile
from collections import defaultdict
from pathlib import Path

from numerics._support.files import write_atomically
from numerics.runners.recording.entries import RecordedRun


def write_archive(folder: Path, path: Path, limit: int) -> int:
    """Leave out later calls, and then the largest runs, until it is under `limit` bytes. Gives how many."""
    files = {
        each.relative_to(folder).as_posix(): each.read_bytes()
        for each in sorted(folder.glob("*/[!.]*"))
        if each.is_file()
    }
    left_out = 0
    while True:
        content, sizes = _zipped(files)
        runs: dict[str, list[str]] = defaultdict(list)
        for name in (each for each in files if each.startswith(f"{RecordedRun.folder}/")):
            runs[name.partition(".")[0]].append(name)
        if (excess := len(content) - limit) < 0 or not runs:
            write_atomically(path, content)
            return left_out
        is_later = {stem: bool(json.loads(files[f"{stem}.json"]).get("call")) for stem in runs}
        order = sorted(runs, key=lambda stem: (not is_later[stem], -sum(map(sizes.__getitem__, runs[stem]))))
        for names in map(runs.__getitem__, order):
            if excess >= 0:
                excess, left_out = excess - sum(sizes[name] for name in names), left_out + 1
                for name in names:
                    del files[name]


def _zipped(files: dict[str, bytes]) -> tuple[bytes, dict[str, int]]:
    """With no times in it, so that the same files give the same archive."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue(), {each.filename: each.compress_size for each in archive.infolist()}
