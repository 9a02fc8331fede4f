"""An executor that stores what it runs."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pydantic_core import to_json
from torch import Tensor

from numerics.backends.base import Backend
from numerics.backends.execution import Executor
from numerics.backends.recordings.entries import Failure, Identity, Run, encode
from numerics.backends.recordings.identity import Feeds, flags_of, identify, may_multiply
from numerics.backends.recordings.reading import Recording
from numerics.backends.recordings.tensors import Packer
from numerics.backends.replay import Replay
from numerics.backends.stages import Ran, Stopped
from numerics.comparison.comparing import Request
from numerics.program.fingerprint import digest
from numerics.program.graph import Program
from numerics.recording import machine
from numerics.recording.folder import Sink

_READ_FLAGS = ("cuda", "tensorrt", "torch-tensorrt", "sim")


@dataclass(frozen=True, kw_only=True)
class Recorder(Executor):
    sink: Sink
    case: str
    recorded: Backend
    """A copy of the executor with another backend stores nothing."""
    seen: list[Identity] = field(default_factory=list)
    """What it has run. The first is the case's whole program."""

    def run(self, program: Program, feeds: Feeds | None = None) -> Ran | Stopped:
        outcome = super().run(program, feeds)
        # A backend that is missing here says nothing about the model, and must not replace a good entry.
        if self.backend is not self.recorded or (isinstance(outcome, Stopped) and outcome.stage == "load"):
            return outcome
        self.seen.append(identity := identify(program, feeds or [program.inputs]))
        whole = identity == self.seen[0] and feeds is None
        ways = self.backend.alternatives(program) if whole else {}
        for way, other in ways.items():
            self._store(program, replace(self, backend=other).run(program, feeds), whole=whole, way=way)
        self._store(program, outcome, whole=whole, ways=tuple(ways))
        return outcome

    def _store(self, program: Program, outcome: Ran | Stopped, **known: Any) -> None:
        backend, packer = self.backend, Packer()
        result: dict[str, Any] = {"details": {}, **known}
        if isinstance(outcome, Stopped):
            result["failure"] = Failure(stage=outcome.stage, reason=outcome.reason)
        else:
            details = to_json(dict(outcome.details), inf_nan_mode="strings", serialize_unknown=True)
            result["details"], result["ran_dtype"] = json.loads(details), outcome.ran_dtype
            result["outputs"] = [
                [packer.add(each) if isinstance(each, Tensor) else str(each) for each in row]
                for row in outcome.runs
            ]
        run = Run(
            case=self.case,
            backend=backend.name,
            simulated=backend.basis == "simulated",
            fuses=backend.fuses,
            dtype=program.dtype,
            identity=self.seen[-1],
            device=str(result["details"].get("device") or machine.processor()),
            driver=machine.driver(),
            processor=machine.processor(),
            versions=machine.versions() | backend.versions(),
            flags=flags_of(self.options(program)),
            follows_flags=backend.name.partition(":")[0] in _READ_FLAGS and may_multiply(program),
            **result,
        )
        key = digest(
            run.case, run.backend, run.way, run.identity.model_dump(), run.follows_flags and run.flags
        )
        stem = re.sub(r"[^a-z0-9]+", "-", backend.name.lower())[-24:].strip("-")
        self.sink(encode(run, f"{stem}-{key[:20]}", packer.packed()))


def replayed(backends: Iterable[Backend]) -> list[Recording]:
    return list(dict.fromkeys(each.recording for each in backends if isinstance(each, Replay)))


def case_executor(executor: Executor, case: str, sink: Sink | None) -> Executor:
    """The executor for one case: it knows the case if it replays, and records into `sink` otherwise."""
    if isinstance(executor.backend, Replay):
        return replace(executor, backend=executor.backend.for_case(case))
    if sink is None:
        return executor
    settings = {each.name: getattr(executor, each.name) for each in fields(Executor)}
    return Recorder(**settings, sink=sink, case=case, recorded=executor.backend)


def case_request(request: Request, case: str, sink: Sink | None) -> Request:
    return replace(request, executors=tuple(case_executor(each, case, sink) for each in request.executors))
