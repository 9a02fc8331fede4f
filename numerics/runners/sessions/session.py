"""A session is something built, which can be called many times."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from numerics.model.program.sample import Sample
from numerics.model.runs import Ran, Stopped
from numerics.runners.backends.base import Backend, Job


class Session(contextlib.AbstractContextManager["Session"]):
    """It builds at its first call, and a failure to build is the outcome of every call."""

    def run(self, sample: Sample, timed: bool = False) -> Ran | Stopped:
        """Call it once. With `timed`, call it some more for `seconds["steady"]`, where it can be timed."""
        raise NotImplementedError

    def run_all(self, samples: Sequence[Sample]) -> list[Ran] | Stopped:
        """Call it on each sample, or give the first failure. A recording keeps these calls as one."""
        runs = []
        for sample in samples:
            if isinstance(ran := self.run(sample), Stopped):
                return ran
            runs.append(ran)
        return runs

    def __exit__(self, *exception: object) -> None:
        """Free what was built."""


@dataclass
class StoppedSession(Session):
    stopped: Stopped

    def run(self, sample: Sample, timed: bool = False) -> Stopped:
        return self.stopped


class SelfServing(Backend):
    """A backend that compiles nothing, and has a session of its own."""

    def session(self, job: Job) -> Session:
        raise NotImplementedError
