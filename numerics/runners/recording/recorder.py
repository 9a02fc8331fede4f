"""Storing what a runner runs."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import to_json
from torch import Tensor

from numerics.model.program.digests import digest
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.runners.backends.base import Backend
from numerics.runners.recording import machine
from numerics.runners.recording.entries import Failure, Identity, RecordedRun, encode
from numerics.runners.recording.folder import Sink
from numerics.runners.recording.identity import flags_of, identify, may_multiply
from numerics.runners.recording.reader import Recording
from numerics.runners.recording.replay import Replay
from numerics.runners.recording.tensors import Packer
from numerics.runners.runner import Runner
from numerics.runners.sessions.session import Session


@dataclass(frozen=True)
class CaseRecorder:
    """Stores the runs of one case on one backend."""

    sink: Sink
    case: str
    recorded: Backend
    """A copy of the runner with another backend stores nothing."""
    seen: list[Identity] = field(default_factory=list)
    """What it has run. The first is the case's whole program."""

    def session(self, runner: Runner, program: Program, session: Session) -> Session:
        return (
            _RecordingSession(self, runner, program, session) if runner.backend is self.recorded else session
        )

    def keep(self, runner: Runner, program: Program, sample: Sample, run: Run | Stopped, call: int) -> None:
        self.keep_all(runner, program, [sample], run if isinstance(run, Stopped) else [run], call, whole=True)

    def keep_all(
        self,
        runner: Runner,
        program: Program,
        samples: Sequence[Sample],
        outcome: list[Run] | Stopped,
        call: int,
        whole: bool,
    ) -> None:
        """Store the outcome. With the case's whole program, also run and store the backend's alternatives."""
        # A backend that is missing here says nothing about the model, and must not replace a good entry.
        if isinstance(outcome, Stopped) and outcome.stage == "load":
            return
        self.seen.append(identity := identify(program, samples))
        whole = whole and identity == self.seen[0] and not call
        ways = runner.backend.alternatives(program) if whole else {}
        for way, other in ways.items():
            with replace(runner, backend=other).open(program, samples[0]) as session:
                self._store(runner, program, session.run_all(samples), whole=whole, way=way)
        self._store(runner, program, outcome, whole=whole, ways=tuple(ways), call=call)

    def _store(self, runner: Runner, program: Program, outcome: list[Run] | Stopped, **known: Any) -> None:
        backend, packer = runner.backend, Packer()
        result: dict[str, Any] = {"details": {}, **known}
        if isinstance(outcome, Stopped):
            result["failure"] = Failure(stage=outcome.stage, reason=outcome.reason)
        else:
            details = to_json(outcome[-1].reported(), inf_nan_mode="strings", serialize_unknown=True)
            result["details"], result["ran_dtype"] = json.loads(details), outcome[-1].ran_dtype
            result["deployed"] = outcome[-1].is_deployed
            result["outputs"] = [
                [
                    packer.add(output) if isinstance(output, Tensor) else output and str(output)
                    for output in ran.outputs
                ]
                for ran in outcome
            ]
        run = RecordedRun(
            case=self.case,
            backend=backend.name,
            simulated=backend.facts.basis == "simulated",
            fuses=backend.facts.fuses,
            dtype=program.dtype,
            identity=self.seen[-1],
            device=str(result["details"].get("device") or machine.processor()),
            driver=machine.driver(),
            processor=machine.processor(),
            versions=machine.versions() | backend.versions(),
            flags=flags_of(runner.options(program)),
            follows_flags=backend.facts.follows_flags and may_multiply(program),
            **result,
        )
        key = digest(
            run.case, run.backend, run.way, run.identity.model_dump(), run.follows_flags and run.flags
        )
        key = digest(key, run.call) if run.call else key
        stem = re.sub(r"[^a-z0-9]+", "-", backend.name.lower())[-24:].strip("-")
        self.sink(encode(run, f"{stem}-{key[:20]}", packer.packed()))


@dataclass
class _RecordingSession(Session):
    recorder: CaseRecorder
    runner: Runner
    program: Program
    session: Session
    calls: int = 0

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        run = self.session.run(sample, timed)
        self.recorder.keep(self.runner, self.program, sample, run, self.calls)
        self.calls += 1
        return run

    def run_all(self, samples: Sequence[Sample]) -> list[Run] | Stopped:
        runs = self.session.run_all(samples)
        self.recorder.keep_all(self.runner, self.program, samples, runs, 0, whole=False)
        return runs

    def __exit__(self, *exception: object) -> None:
        self.session.__exit__(*exception)


def replayed(backends: Iterable[Backend]) -> list[Recording]:
    return list(dict.fromkeys(backend.recording for backend in backends if isinstance(backend, Replay)))


def case_runner(runner: Runner, case: str, sink: Sink | None) -> Runner:
    """The runner for one case: it knows the case if it replays, and records into `sink` otherwise."""
    if isinstance(runner.backend, Replay):
        return replace(runner, backend=runner.backend.for_case(case))
    if sink is None:
        return runner
    return replace(runner, recorder=CaseRecorder(sink, case, runner.backend))
