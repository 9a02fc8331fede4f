"""`cmd:COMMAND`: a program that reads the samples from one folder and writes its outputs into another."""

import json
import math
import os
import shlex
import shutil
import signal
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from rich.text import Text
from torch import Tensor

from numerics._support.arrays import to_bits
from numerics._support.errors import NumericsError, summarize
from numerics._support.files import decode
from numerics._support.ledger import note_read
from numerics._support.logs import LOG
from numerics._support.programs import run_program
from numerics._support.worker_process import scratch_folder
from numerics._support.workers import last_words
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.candidates.base import OfflineCandidate
from numerics.runners.candidates.saved import TIMINGS, PrecomputedSession, outputs_in
from numerics.runners.sessions.session import Session

_FORM = "Write it as 'cmd:PROGRAM {inputs} {outputs}'."


class Command(OfflineCandidate):
    """A candidate that is another program."""

    facts = Facts(isolated=False, compiles=False, exposes=False)

    def __init__(self, spec: str) -> None:
        self.name, text = spec, spec.removeprefix("cmd:")
        try:
            self._words = shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
        except ValueError as error:
            raise NumericsError(f"{spec}: {error}. Quote its words as in a shell.") from None
        if not self._words:
            raise NumericsError(f"cmd: names no program. {_FORM}")
        self._words[0] = os.path.expanduser(self._words[0])
        note_read(*self._words, *(word.partition("=")[2] for word in self._words))

    def session(self, request: BuildRequest, samples: Iterable[Sample], timeout: float) -> Session:
        if not shutil.which(self._words[0]):
            raise NumericsError(
                f'{self.name}: "{self._words[0]}" is no program that can be run. Check its path. '
                "No shell reads the command, so start a script with its interpreter."
            )
        return PrecomputedSession(self._outcomes(request, samples, timeout))

    def _outcomes(
        self, request: BuildRequest, samples: Iterable[Sample], timeout: float
    ) -> Iterator[Run | Stopped]:
        with scratch_folder() as folder:
            inputs, outputs = folder / "inputs", folder / "outputs"
            inputs.mkdir()
            outputs.mkdir()
            count = 0
            for sample in samples:
                _save(inputs / f"{count}.npz", request.named(sample))
                count += 1
            words = [
                w.replace("{inputs}", str(inputs)).replace("{outputs}", str(outputs)) for w in self._words
            ]
            stopped, after = _execute(words, folder, timeout)
            files = [outputs / f"{index}.npz" for index in range(count)]
            if stopped and all(file.exists() for file in files):  # No sample would show that it went wrong.
                yield from [stopped] * count
                return
            timings, details = _timings(outputs / TIMINGS)
            for file in files:
                if file.exists():
                    run = _written(file, stopped)
                    seconds = timings.get(file.stem, {})
                    yield replace(run, seconds=seconds, details=details) if isinstance(run, Run) else run
                elif (refusal := file.with_suffix(".txt")).is_file():
                    yield Stopped("run", _one_line(decode(refusal.read_bytes()))[:400] or "it was refused")
                else:
                    hint = "" if "{outputs}" in self.name else f". {_FORM}"
                    yield stopped or Stopped(
                        "run", f"the command wrote no {file.name}{after}{hint}", is_absent=True
                    )


def _save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write an `.npz`, in which the floats that NumPy lacks are float32. `np.savez` reserves some names."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, tensor in tensors.items():
                is_foreign = tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.half
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, to_bits((tensor.float() if is_foreign else tensor).cpu()))
    except OSError as error:
        raise NumericsError(f"cannot write {path}: {error.strerror}. Set TMPDIR to another folder.") from None


def _execute(words: list[str], folder: Path, timeout: float) -> tuple[Stopped | None, str]:
    """Run it to its end, and leave none of its processes. Gives what went wrong, and its last words."""
    try:
        status, printed = run_program(words, timeout, folder)
    except OSError as error:
        raise NumericsError(
            f"{words[0]} cannot be run ({error.strerror}). Start a script with its interpreter."
        ) from None
    LOG.debug("%s printed:\n%s", words[0], printed.decode(errors="replace"))
    after = f" after: {last}" if (last := _one_line(last_words(printed))) else ""
    if status is None:
        reason = f"the command was stopped at its limit of {timeout:g} s{after}. Allow more with --timeout"
        return Stopped("run", reason, at_limit=True), after
    signals = {other.value: other.name for other in signal.Signals}
    how = f"died of {signals.get(-status, -status)}" if status < 0 else f"exited with status {status}"
    return Stopped("run", f"the command {how}{after}") if status else None, after


def _one_line(text: str) -> str:
    """The text without its line breaks and terminal colours."""
    return " ".join(Text.from_ansi(text).plain.split())


def _written(file: Path, stopped: Stopped | None) -> Run | Stopped:
    try:
        return next(outputs_in(file))
    except NumericsError as error:
        return stopped or Stopped("run", "the command's " + str(error).replace(str(file), file.name))


def _timings(path: Path) -> tuple[dict[str, dict[str, float]], dict[str, str]]:
    """The seconds of each sample, by its number, and a detail for the report if the file is not right."""
    if not path.exists():
        return {}, {}
    try:
        timings = {
            key.removesuffix(".npz"): {
                kind: float(row[kind]) for kind in ("first_call", "steady") if kind in row
            }
            for key, row in json.loads(decode(path.read_bytes())).items()
        }
        if not all(
            row and all(0 <= number < math.inf for number in row.values()) for row in timings.values()
        ):
            raise ValueError("a sample has no valid times")
    except (OSError, ValueError, TypeError, AttributeError) as error:
        form = '{"0": {"first_call": 1.2, "steady": 0.003}}'
        return {}, {"timings": f"{TIMINGS} was left out ({summarize(error, 120)}). Write it as {form}"}
    return timings, {}
