"""An executor that stores what it runs."""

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
from numerics.model.runs import Ran, Stopped
from numerics.runners.backends.base import Backend
from numerics.runners.recording import machine
from numerics.runners.recording.entries import Failure, Identity, Run, encode
from numerics.runners.recording.folder import Sink
from numerics.runners.recording.identity import flags_of, identify, may_multiply
from numerics.runners.recording.reader import Recording
from numerics.runners.recording.replay import Replay
from numerics.runners.recording.tensors import Packer
from numerics.runners.runner import Executor
from numerics.runners.sessions.session import Session


@dataclass(frozen=True, kw_only=True)
class Recorder(Executor):
    sink: Sink
    case: str
    recorded: Backend
    """A copy of the executor with another backend stores nothing."""
    seen: list[Identity] = field(default_factory=list)
    """What it has run. The first is the case's whole program."""

    def open(self, program: Program, example: Sample, serves: Sequence[Sample] = ()) -> Session:
        session = super().open(program, example, serves)
        return _Storing(self, program, session) if self.backend is self.recorded else session

    def serves_both(self, first: Program, second: Program) -> bool:
        """Each call is stored under its session's program."""
        return first is second

    def keep(self, program: Program, sample: Sample, ran: Ran | Stopped, call: int) -> None:
        self.keep_all(program, [sample], ran if isinstance(ran, Stopped) else [ran], call, whole=True)

    def keep_all(
        self,
        program: Program,
        samples: Sequence[Sample],
        outcome: list[Ran] | Stopped,
        call: int,
        whole: bool,
    ) -> None:
        """Store the outcome. With the case's whole program, also run and store the backend's alternatives."""
        # A backend that is missing here says nothing about the model, and must not replace a good entry.
        if isinstance(outcome, Stopped) and outcome.stage == "load":
            return
        self.seen.append(identity := identify(program, samples))
        whole = whole and identity == self.seen[0] and not call
        ways = self.backend.alternatives(program) if whole else {}
        for way, other in ways.items():
            with replace(self, backend=other).open(program, samples[0]) as session:
                self._store(program, session.run_all(samples), whole=whole, way=way)
        self._store(program, outcome, whole=whole, ways=tuple(ways), call=call)

    def _store(self, program: Program, outcome: list[Ran] | Stopped, **known: Any) -> None:
        backend, packer = self.backend, Packer()
        result: dict[str, Any] = {"details": {}, **known}
        if isinstance(outcome, Stopped):
            result["failure"] = Failure(stage=outcome.stage, reason=outcome.reason)
        else:
            details = to_json(outcome[-1].reported(), inf_nan_mode="strings", serialize_unknown=True)
            result["details"], result["ran_dtype"] = json.loads(details), outcome[-1].ran_dtype
            result["deployed"] = outcome[-1].is_deployed
            result["outputs"] = [
                [packer.add(each) if isinstance(each, Tensor) else each and str(each) for each in ran.outputs]
                for ran in outcome
            ]
        run = Run(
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
            flags=flags_of(self.options(program)),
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
class _Storing(Session):
    recorder: Recorder
    program: Program
    session: Session
    calls: int = 0

    def run(self, sample: Sample, timed: bool = False) -> Ran | Stopped:
        ran = self.session.run(sample, timed)
        self.recorder.keep(self.program, sample, ran, self.calls)
        self.calls += 1
        return ran

    def run_all(self, samples: Sequence[Sample]) -> list[Ran] | Stopped:
        runs = self.session.run_all(samples)
        self.recorder.keep_all(self.program, samples, runs, 0, whole=False)
        return runs

    def __exit__(self, *exception: object) -> None:
        self.session.__exit__(*exception)


def replayed(backends: Iterable[Backend]) -> list[Recording]:
    return list(dict.fromkeys(each.recording for each in backends if isinstance(each, Replay)))


def case_executor(executor: Executor, case: str, sink: Sink | None) -> Executor:
    """The executor for one case: it knows the case if it replays, and records into `sink` otherwise."""
    if isinstance(executor.backend, Replay):
        return replace(executor, backend=executor.backend.for_case(case))
    if sink is None:
        return executor
    return Recorder(**executor.settings(), sink=sink, case=case, recorded=executor.backend)
