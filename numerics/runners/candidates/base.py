"""The contract of a candidate."""

from collections.abc import Iterable

from numerics.model.program.sample import Sample
from numerics.runners.backends.base import Backend, CallableBackend
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.sessions.session import Session


class Candidate(CallableBackend):
    """A shipped thing that is called as the model is. `name` is how the user named it."""

    takes_flags = False

    @property
    def repeats(self) -> bool:
        return True

    def for_cuda(self) -> Backend:
        """A file or a command says for itself where it runs."""
        return super().for_cuda() if self.can_move else self


class OfflineCandidate(Candidate):
    """Outputs that were computed out of our reach, for all the samples at once."""

    @property
    def repeats(self) -> bool:
        return self.facts.basis == "measured"

    def session(self, request: BuildRequest, samples: Iterable[Sample], timeout: float) -> Session:
        """Its calls are `samples`, in order. Each `Run` has `names`."""
        raise NotImplementedError
