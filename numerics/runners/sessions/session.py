"""A session is something built, which can be called many times."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.quantised.records import Audit
from numerics.model.runs import Run, Stopped
from numerics.runners.backends.base import Backend, Job

FileAuditor = Callable[[Program, Sample, Run], Audit]
"""Audits one call of a quantised file."""


class Session(contextlib.AbstractContextManager["Session"]):
    """It builds at its first call, and a failure to build is the outcome of every call."""

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        """Call it once. With `timed`, call it some more for `seconds["steady"]`, where it can be timed."""
        raise NotImplementedError

    def run_all(self, samples: Sequence[Sample]) -> list[Run] | Stopped:
        """Call it on each sample, or give the first failure. A recording keeps these calls as one."""
        runs = []
        for sample in samples:
            if isinstance(run := self.run(sample), Stopped):
                return run
            runs.append(run)
        return runs

    def __exit__(self, *exception: object) -> None:
        """Free what was built."""


@dataclass
class StoppedSession(Session):
    """One that could not be built."""

    stopped: Stopped

    def run(self, sample: Sample, timed: bool = False) -> Stopped:
        return self.stopped


class ReplayBackend(Backend):
    """A backend that compiles nothing, and has a session of its own."""

    def session(self, job: Job) -> Session:
        raise NotImplementedError
