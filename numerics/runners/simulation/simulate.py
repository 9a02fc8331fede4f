"""`simulate`: a policy's arithmetic around any code."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from numerics.policy.load import PolicyLike
from numerics.policy.rules import Rule
from numerics.runners.simulation.device import device_for
from numerics.runners.simulation.engine import Simulation
from numerics.runners.simulation.onnx_path import stages_of
from numerics.runners.simulation.onnx_path.stage import Respelling


@contextlib.contextmanager
def simulate(
    policy: PolicyLike, *, gpu: str | None = None, choices: Collection[str] = (), seed: int = 0
) -> Iterator["Simulated"]:
    """Compute the CPU tensors of the block as the policy's device would. The results are simulated.

    `gpu` is the generation, such as `a100`. `choices` names the policy's hardware choices to take.
    `seed` drives the order of atomics. Torch flags such as `allow_tf32` are honoured as they change.
    """
    simulation = Simulation(device_for(policy, gpu, choices), seed)
    stages = stages_of(simulation.device.policy)
    with contextlib.ExitStack() as stack:
        for mode in (simulation, *stages):
            stack.enter_context(mode)
        yield Simulated(simulation, stages)


class Simulated:
    """What a simulation has rested on so far."""

    def __init__(self, simulation: Simulation, stages: Sequence[Respelling] = ()) -> None:
        self._simulation, self._stages = simulation, stages

    @property
    def evidence(self) -> list[Mapping[str, Any]]:
        """Each rule that was used, with how well it is known."""
        used = self._simulation.rules
        rules = [evidence_of(rule) for rule in self._simulation.device.policy.rules if rule.origin in used]
        return [*rules, *(entry for stage in self._stages for entry in stage.evidence())]

    @property
    def unmodelled(self) -> list[str]:
        """The ops that no rule describes. They ran on PyTorch's CPU kernels."""
        return sorted(self._simulation.unmodelled)


def evidence_of(rule: Rule) -> dict[str, Any]:
    return {
        "rule": str(rule.origin),
        "evidence": rule.settings["evidence"],
        "source": rule.settings.get("source"),
    }
