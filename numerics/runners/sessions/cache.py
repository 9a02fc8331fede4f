"""A folder of compiled forms, which outlives the process that built them.

An entry is one uncompressed zip file, so one rename publishes it whole, and its checksums show any damage.
Two processes that miss at once both build, and the later rename wins.
"""

import contextlib
import io
import json
import os
import platform
import shutil
import time
import zipfile
from dataclasses import asdict, replace
from pathlib import Path

import torch

from numerics._support.errors import NumericsError, summarize
from numerics._support.files import check_writable, write_atomically
from numerics._support.logs import LOG
from numerics._support.worker_process import scratch_folder
from numerics._version import __version__
from numerics.model.program.digests import digest, graph_digest, weights_digest
from numerics.runners.backends.base import AheadOfTime, Backend, Compiled, Job

HIT, MISS, REBUILT = "hit", "miss", "rebuilt"
_FORMAT = 1
_MANIFEST = "numerics-cache.json"
_ABANDONED_SECONDS = 3600


def checked_cache(folder: Path) -> Path:
    """The folder, made if need be. One that is read-only will do if it holds entries."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = "it is a file" if folder.exists() else error.strerror
        raise NumericsError(f"cannot keep a cache in {folder}: {problem}. Choose another folder.") from None
    if not any(folder.glob("*.zip")):
        check_writable(folder / "entry.zip")
    for scratch in folder.glob(".numerics-*.tmp"):  # Left by a writer that was killed.
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_SECONDS:
                scratch.unlink()
    return folder.resolve()


def cache_key(backend: AheadOfTime, job: Job) -> str:
    program = job.program
    # The strides and the sizes that a compiler tunes for are those of the example.
    inputs = [
        (str(tensor.dtype), list(tensor.shape), list(tensor.stride())) for tensor in job.example.tensors
    ]
    return digest(
        _FORMAT,
        backend.name,
        *(job.file.content() if job.file else (graph_digest(program), weights_digest(program))),
        [program.dtype, str(program.default_dtype), inputs, job.ranges()],
        asdict(replace(job.options, seed=0)),
        {"numerics": __version__, "torch": str(torch.__version__), **backend.versions()},
        [platform.system(), platform.machine(), platform.libc_ver(), dict(backend.target())],
    )


def compile_or_load(backend: Backend, job: Job, cache: Path | None) -> Compiled:
    """With a cache, `details["cache"]` says whether the entry was a hit, a miss, or damaged and rebuilt."""
    if cache is None or not isinstance(backend, AheadOfTime):
        return backend.compile(job)
    key = cache_key(backend, job)
    entry = cache / f"{backend.name}-{key[:40]}.zip"
    present = os.path.lexists(entry)
    if present:
        try:
            with scratch_folder() as folder:
                _unpack(entry, key, folder)
                return replace(_noted(backend.open(job, folder), cache=HIT), from_cache=True)
        except Exception as error:  # A runtime may refuse a whole file too, as after a change of driver.
            LOG.debug("rebuilding %s: %s", entry, summarize(error))
    with scratch_folder() as folder:
        backend.build(job, folder)
        compiled = _noted(backend.open(job, folder), cache=REBUILT if present else MISS)
        try:
            write_atomically(entry, _packed(folder, key))
        except (NumericsError, OSError) as error:
            return _noted(compiled, cache_error=str(error))
    return compiled


def _noted(compiled: Compiled, **details: str) -> Compiled:
    return replace(compiled, details={**compiled.details, **details})


def _packed(folder: Path, key: str) -> bytes:
    files = sorted(folder.iterdir())
    manifest = {"format": _FORMAT, "key": key, "files": [file.name for file in files]}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", strict_timestamps=False) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for file in files:
            archive.write(file, file.name)
    return data.getvalue()


def _unpack(entry: Path, key: str, folder: Path) -> None:
    with zipfile.ZipFile(entry) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        if (manifest["format"], manifest["key"]) != (_FORMAT, key):
            raise ValueError("it was built for something else")
        for name in manifest["files"]:
            with archive.open(name) as source, (folder / Path(name).name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
