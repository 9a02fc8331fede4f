"""Outputs that were saved elsewhere: a file, or a folder with one for each sample."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from numerics._support.errors import NumericsError, counted
from numerics._support.files import decode
from numerics._support.tensors import named_leaves
from numerics.model.inputs import polygraphy
from numerics.model.inputs.tensor_files import (
    JSON,
    SUFFIXES,
    UNNAMED_BYTES,
    UNNAMED_FORMAT,
    files_in,
    read_tensors,
    reading,
)
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.policy.catalog.backends import BUILT_IN, Facts
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.candidates import trtexec
from numerics.runners.candidates.base import OfflineCandidate
from numerics.runners.candidates.matching import UnorderedName
from numerics.runners.sessions.session import Session

TIMINGS = "timings.json"
"""The file in which a command may report its times, beside its outputs."""
_TENSORRT_RUNNER = re.compile(r"(trt|trtexec|tensorrt)(?![a-z])", re.IGNORECASE)
"""Polygraphy's own are `trt-runner-N0-...` and `trtexec-runner-N0-...`."""


class SavedOutputs(OfflineCandidate):
    """A candidate that is only its outputs."""

    facts = Facts(basis="recorded", isolated=False, compiles=False, exposes=False)

    def __init__(self, spec: str, path: Path, runner: str | None = None) -> None:
        """`runner` is the start of the name of one of Polygraphy's runners."""
        self.name, self._path, self._runner = spec, path, runner
        if (files := self._files()) and all(_is_tensorrts(file, runner) for file in files):
            self.facts = replace(self.facts, device=BUILT_IN["tensorrt"].device)

    def _files(self) -> list[Path]:
        if not self._path.is_dir():
            return [self._path]
        return [path for path in files_in(self._path, SUFFIXES) if path.name != TIMINGS]

    def session(self, request: BuildRequest, samples: Iterable[Sample], timeout: float) -> Session:
        files = self._files()
        if not files:
            raise NumericsError(
                f"{self._path} holds no {', '.join(SUFFIXES)} files. Name the folder of the saved outputs."
            )
        saved, given = sum(_count(file, self._runner) for file in files), sum(1 for _ in samples)
        if saved != given:
            raise NumericsError(
                f"{self.name} holds the outputs of {counted(saved, 'sample')}, but the model is given "
                f"{given:,}. Pass all the inputs that they were computed from, in order, with --samples."
            )
        return PrecomputedSession(run for file in files for run in outputs_in(file, self._runner))


class PrecomputedSession(Session):
    """Its calls give the outcomes one after another."""

    def __init__(self, outcomes: Iterator[Run | Stopped]) -> None:
        self._outcomes = outcomes

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        return next(self._outcomes, Stopped("run", "it has outputs only for the samples that were given"))

    def __exit__(self, *exception: object) -> None:
        if close := getattr(self._outcomes, "close", None):
            close()


def outputs_in(path: Path, runner: str | None = None) -> Iterator[Run]:
    """Every tensor that the file has for each of its samples."""
    if path.suffix.lower() != JSON:
        yield _run(read_tensors(path), path, is_ordered=path.suffix.lower() != ".safetensors")
    elif trtexec.is_export(content := _parsed(path)):
        with reading(path):
            tensors, digits = trtexec.exported_outputs(content)
        yield _run(tensors, path, digits, is_ordered=False)
    else:
        for iteration in _chosen_run(content, path, runner)[1]:
            yield _run(polygraphy.decoded(iteration, path), path)


def _count(path: Path, runner: str | None) -> int:
    if path.suffix.lower() != JSON or trtexec.is_export(content := _parsed(path)):
        return 1
    return len(_chosen_run(content, path, runner)[1])


def _is_tensorrts(path: Path, runner: str | None) -> bool:
    """Whether trtexec wrote the file, or a runner of Polygraphy's that is named for TensorRT."""
    if path.suffix.lower() != JSON:
        return False
    content = _parsed(path)
    return trtexec.is_export(content) or bool(_TENSORRT_RUNNER.match(_chosen_run(content, path, runner)[0]))


def _parsed(path: Path) -> Any:
    with reading(path):
        return json.loads(trtexec.as_json(decode(path.read_bytes())))


def _chosen_run(content: Any, path: Path, runner: str | None) -> tuple[str, list[polygraphy.Iteration]]:
    """The name and the outputs of one of Polygraphy's runners."""
    with reading(path):
        runs = polygraphy.saved_runs(content)
    if not runs:
        raise NumericsError(
            f"{path} holds no outputs. Write it with Polygraphy's --save-outputs or trtexec's --exportOutput."
        )
    exact = [run for run in runs if run[0] == runner]
    chosen = exact or [run for run in runs if run[0].startswith(runner or "")]
    if len(chosen) != 1:
        names = [name for name, _ in runs]
        raise NumericsError(
            f"{path} holds the outputs of {', '.join(names)}. Choose one by the start of its name, after a "
            f"colon: --candidate PATH:{names[0].partition('-')[0]}"
        )
    return chosen[0]


def _run(content: Any, path: Path, digits: int | None = None, is_ordered: bool = True) -> Run:
    parts = content.items() if isinstance(content, Mapping) else [("output", content)]
    leaves = (pair for key, value in parts for pair in named_leaves(value, str(key)))
    tensors = {name: leaf.detach() for name, leaf in leaves if isinstance(leaf, Tensor)}
    if not tensors:
        raise NumericsError(f"{path} holds no tensors. Save the outputs again.")
    if unnamed := [name for name, tensor in tensors.items() if tensor.dtype == UNNAMED_BYTES]:
        raise NumericsError(f'{path}: "{unnamed[0]}" {UNNAMED_FORMAT}')
    names = tuple(tensors if is_ordered else map(UnorderedName, tensors))
    return Run(tuple(tensors.values()), names=names, digits=digits)
