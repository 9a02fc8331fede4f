"""`replay:DIR`: what a backend gave when it was recorded, for a machine that lacks it."""

import copy
import re
from typing import Any

import torch

from numerics._errors import NumericsError, unknown
from numerics.backends.base import Backend, Options
from numerics.backends.recordings.entries import Identity, Run
from numerics.backends.recordings.identity import Feeds, changes, flags_of, identify, same_torch
from numerics.backends.recordings.reading import PREFIX, open_recording, split_spec
from numerics.backends.recordings.tensors import Unpacker
from numerics.backends.stages import Ran, Stopped
from numerics.program.fingerprint import tensors_digest
from numerics.program.graph import Program

_CHANGED = {"graph": "the model's graph", "weights": "the model's weights", "inputs": "the inputs"}


class Replay(Backend):
    """Its `name` is the recorded backend's, so that a policy treats the two alike."""

    isolated = False
    compiles = False

    def __init__(self, spec: str) -> None:
        path, chosen = split_spec(spec)
        self.recording, self._label = open_recording(path), PREFIX + spec
        held = sorted(self.recording.runs)
        if chosen is None and len(held) > 1:
            names = " or ".join(f"{self._label}@{each}" for each in held)
            raise NumericsError(f"{path} holds several backends. Name one: {names}.")
        if chosen not in (None, *held):
            raise NumericsError(f"{path}: {unknown('recorded backend', str(chosen), held)}")
        self.name = chosen or held[0]
        self._runs = self.recording.runs[self.name]
        self.fuses = self._runs[0].fuses
        self.basis = "simulated" if self._runs[0].simulated else "recorded"
        self._case: str | None = None
        self._way = ""
        self._served: Run | None = None
        """The last whole program that was found."""

    @property
    def label(self) -> str:
        return self._label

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

    def recall(self, program: Program, feeds: Feeds, options: Options) -> Ran | Stopped:
        now, flags = identify(program, feeds), flags_of(options)
        alike = (run for run in self._runs if run.identity.inputs == now.inputs and run.way == self._way)
        found = [run for run in alike if not changes(run, now, flags)]
        if not found:
            return Stopped("load", self._why_not(program.dtype, feeds, now, flags))
        run = max(found, key=lambda each: (each.identity == now, self._is_this_case(each)))
        self._served = run if run.whole else self._served
        if run.failure:
            return Stopped(run.failure.stage, run.failure.reason)
        stored = Unpacker(self.recording.data(run))
        outputs = tuple(
            tuple(each if isinstance(each, str) else stored.tensor(each) for each in row)
            for row in run.outputs
        )
        return Ran(outputs, run.ran_dtype, {**run.details, "recorded": _origin(run)})

    def _is_this_case(self, run: Run) -> bool:
        return self._case is not None and _without_folders(run.case) == _without_folders(self._case)

    def _why_not(self, dtype: str, feeds: Feeds, now: Identity, flags: dict[str, Any]) -> str:
        where = f"the recording of {self.name} in {self.recording.path}"
        if len(feeds) > 1:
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
        run = min(candidates, key=lambda each: len(changes(each, now, flags)))
        changed = changes(run, now, flags)
        doubt = "" if own or changed == ["flags"] else ", or is of another case"
        return f"{where} is stale{doubt}: {_staleness(run, changed, flags)}"


def _resembles(run: Run, now: Identity, flags: dict[str, Any]) -> bool:
    same = {"graph", "weights", "inputs"} - set(changes(run, now, flags))
    return bool(same - {"weights"}) or (bool(same) and now.weights != tensors_digest(()))


def _without_folders(case: str) -> str:
    return re.sub(r"^[^:]*[/\\]", "", case)


def _staleness(run: Run, changed: list[str], flags: dict[str, Any]) -> str:
    if changed == ["flags"]:
        differing = ", ".join(f"{key} = {each}" for key, each in run.flags.items() if flags.get(key) != each)
        return f"it ran with {differing}, and this policy asks otherwise. Record it under this policy"
    what = " and ".join(_CHANGED[part] for part in changed if part in _CHANGED)
    text = f"{what} changed since {run.case} was recorded. Record it again"
    if not same_torch(run):
        return f"{text}. It was recorded under torch {run.versions.get('torch')}, which may be the cause"
    if "graph" not in changed and not run.processor.endswith(torch.backends.cpu.get_cpu_capability()):
        return f"{text}. It was recorded on {run.processor}, where computed values may differ"
    return text


def _origin(run: Run) -> dict[str, Any]:
    parts = [f"{run.backend} on {run.device}", run.driver and f"driver {run.driver}"]
    parts += [f"{name} {each}" for name, each in run.versions.items() if name not in ("numpy", "python")]
    kept = run.model_dump(include={"backend", "device", "driver", "processor", "versions", "flags"})
    return kept | {"summary": ", ".join(filter(None, parts))}
