"""`replay:DIR`: what a backend gave when it was recorded, for a machine that lacks it."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from numerics._support.errors import NumericsError, unknown
from numerics.model.program.digests import tensors_digest
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.policy.catalog.backends import PREFIXED
from numerics.runners.backends.base import Backend, Job
from numerics.runners.recording.entries import Identity, RecordedRun, Stored
from numerics.runners.recording.identity import changes, flags_of, identify, same_torch
from numerics.runners.recording.reader import PREFIX, Recording, open_recording, split_spec
from numerics.runners.recording.tensors import Unpacker
from numerics.runners.sessions.session import ReplayBackend, Session

_CHANGED = {"graph": "the model's graph", "weights": "the model's weights", "inputs": "the inputs"}


class Replay(ReplayBackend):
    """Its `name` is the recorded backend's, so that a policy treats the two alike."""

    def __init__(self, recording: Recording, name: str, label: str) -> None:
        self.recording, self.name, self._label, self._runs = recording, name, label, recording.runs[name]
        first = self._runs[0]
        self.facts = replace(PREFIXED["replay"], fuses=first.fuses)
        self.facts = replace(self.facts, basis="simulated") if first.simulated else self.facts
        self._case: str | None = None
        self._way = ""
        self._served: RecordedRun | None = None
        """The last whole program that was found."""

    @classmethod
    def named(cls, spec: str) -> Sequence["Replay"]:
        """`DIR@BACKEND`, or with `DIR` alone each backend in the recording."""
        path, chosen = split_spec(spec)
        recording = open_recording(path)
        if chosen not in (None, *recording.runs):
            raise NumericsError(f"{path}: {unknown('recorded backend', str(chosen), recording.runs)}")
        names = [chosen] if chosen else sorted(recording.runs)
        return [
            cls(recording, name, PREFIX + spec + (f"@{name}" if len(names) > 1 else "")) for name in names
        ]

    @property
    def label(self) -> str:
        return self._label

    @property
    def repeats(self) -> bool:
        return any(run.call for run in self._runs)

    def for_case(self, case: str) -> "Replay":
        """Runs are found by their content. The case's name only tells a stale run from a missing one."""
        other = copy.copy(self)
        other._case, other._served = case, None
        return other

    def alternatives(self, program: Program) -> dict[str, Backend]:
        found: dict[str, Backend] = {}
        for way in self._served.ways if self._served else ():
            other = found[way] = copy.copy(self)
            other._way = way
        return found

    def session(self, job: Job) -> Session:
        return _ReplaySession(self, job)

    def recall(self, job: Job, samples: Sequence[Sample], call: int) -> list[Run] | Stopped:
        now, flags = identify(job.program, samples), flags_of(job.options)
        alike = (run for run in self._runs if run.identity.inputs == now.inputs and run.way == self._way)
        found = [run for run in alike if run.call == call and not changes(run, now, flags)]
        if not found:
            return Stopped("load", self._why_not(job.program.dtype, len(samples), now, flags), is_absent=True)
        run = max(found, key=lambda other: (other.identity == now, self._is_this_case(other)))
        self._served = run if run.whole else self._served
        if run.failure:
            return Stopped(run.failure.stage, run.failure.reason)
        stored = Unpacker(self.recording.data(run))
        rows = (
            tuple(stored.tensor(other) if isinstance(other, Stored) else other for other in row)
            for row in run.outputs
        )
        details = {**run.details, "recorded": _origin(run)}
        changed, unmodelled = (tuple(run.details.get(key, ())) for key in ("changed_inputs", "unmodelled"))
        ran = Run(
            (),
            run.ran_dtype,
            details,
            {},
            changed,
            unmodelled,
            is_deployed=run.deployed,
            unjudged=run.details.get("unjudged", {}),
            narrow_sums=run.details.get("narrow_sums"),
        )
        side_effects = tuple(run.details.get("side_effects", ()))
        return [replace(ran, outputs=row, side_effects=side_effects) for row in rows]

    def _is_this_case(self, run: RecordedRun) -> bool:
        return self._case is not None and _without_folders(run.case) == _without_folders(self._case)

    def _why_not(self, dtype: str, calls: int, now: Identity, flags: dict[str, Any]) -> str:
        where = f"the recording of {self.name} in {self.recording.path}"
        if calls > 1:
            return f"{where} lacks this probe. Record it with numerics probe --record"
        if self._served:
            return (
                f"{where} holds this model, but not this part or variant of it. "
                f"Record it with the same policy and --per-op, or use {self.name} itself"
            )
        whole = [run for run in self._runs if run.whole and not run.way]
        own = [run for run in whole if self._is_this_case(run)]
        if not (
            related := own or [run for run in whole if run.dtype == dtype and _resembles(run, now, flags)]
        ):
            return f"{where} has no entry for this model and these inputs. Record it where {self.name} runs"
        if not (candidates := [run for run in related if run.dtype == dtype]):
            held = ", ".join(sorted({run.dtype for run in related}))
            return f"{where} has no entry for this case in {dtype}, only in {held}. Record it in {dtype}"
        run = min(candidates, key=lambda other: len(changes(other, now, flags)))
        changed = changes(run, now, flags)
        doubt = "" if own or changed == ["flags"] else ", or is of another case"
        return f"{where} is stale{doubt}: {_staleness(run, changed, flags)}"


@dataclass
class _ReplaySession(Session):
    replay: Replay
    job: Job
    calls: int = 0

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        runs = self.run_all([sample])
        return runs if isinstance(runs, Stopped) else runs[0]

    def run_all(self, samples: Sequence[Sample]) -> list[Run] | Stopped:
        self.calls += 1
        return self.replay.recall(self.job, samples, self.calls - 1)


def _resembles(run: RecordedRun, now: Identity, flags: dict[str, Any]) -> bool:
    same = {"graph", "weights", "inputs"} - set(changes(run, now, flags))
    return bool(same - {"weights"}) or (bool(same) and now.weights != tensors_digest(()))


def _without_folders(case: str) -> str:
    return re.sub(r"^[^:]*[/\\]", "", case)


def _staleness(run: RecordedRun, changed: list[str], flags: dict[str, Any]) -> str:
    if changed == ["flags"]:
        differing = ", ".join(f"{key} = {flag}" for key, flag in run.flags.items() if flags.get(key) != flag)
        return f"it ran with {differing}, and this policy asks otherwise. Record it under this policy"
    what = " and ".join(_CHANGED[part] for part in changed if part in _CHANGED)
    text = f"{what} changed since {run.case} was recorded. Record it again"
    if not same_torch(run):
        return f"{text}. It was recorded under torch {run.versions.get('torch')}, which may be the cause"
    if "graph" not in changed and not run.processor.endswith(torch.backends.cpu.get_cpu_capability()):
        return f"{text}. It was recorded on {run.processor}, where computed values may differ"
    return text


def _origin(run: RecordedRun) -> dict[str, Any]:
    parts = [f"{run.backend} on {run.device}", run.driver and f"driver {run.driver}"]
    parts += [
        f"{name} {version}" for name, version in run.versions.items() if name not in ("numpy", "python")
    ]
    kept = run.model_dump(include={"backend", "device", "driver", "processor", "versions", "flags"})
    return kept | {"summary": ", ".join(filter(None, parts))}
