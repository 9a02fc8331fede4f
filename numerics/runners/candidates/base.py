"""The contract of a candidate."""

from collections.abc import Iterable

from numerics.model.program.sample import Sample
from numerics.runners.backends.base import Backend, Shipping
from numerics.runners.backends.build_request import Shipment
from numerics.runners.sessions.session import Session


class Candidate(Shipping):
    """A shipped thing that is called as the model is. `name` is how the user named it."""

    takes_flags = False

    def for_cuda(self) -> Backend:
        """A file or a command says for itself where it runs."""
        return super().for_cuda() if self.can_move else self


class Elsewhere(Candidate):
    """Outputs that were computed out of our reach, for the given samples and no others."""

    @property
    def repeats(self) -> bool:
        return False

    def session(self, shipment: Shipment, samples: Iterable[Sample], timeout: float) -> Session:
        """Its calls are `samples`, in order, which can be iterated many times. Each `Ran` has `names`."""
        raise NotImplementedError
