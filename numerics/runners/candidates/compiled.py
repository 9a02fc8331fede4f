"""A model that is handed over already compiled, as a whole or in parts."""

from collections.abc import Callable
from typing import Any

from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.build_request import Shipment
from numerics.runners.candidates.base import Candidate


class OwnCompile(Candidate):
    """A copy of it, compiled with the user's options. They may hold anything, so it runs in this process."""

    name = "torch.compile"
    facts = Facts(isolated=False)
    wraps = casts = keeps_compiles = can_move = True

    def ship(self, shipment: Shipment) -> Callable[..., Any]:
        model, wrapping = shipment.call.model, shipment.call.wrapping
        return wrapping(model) if wrapping else model
