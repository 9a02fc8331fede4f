"""The verdicts on a captured case, which can be run again without running its test again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from numerics.backends.base import Backend
from numerics.backends.cpu import Cpu
from numerics.backends.cuda import Cuda
from numerics.backends.execution import Executor
from numerics.backends.simulated import Sim
from numerics.backends.stages import Ran, Stopped
from numerics.comparison.outputs import OutputJudge
from numerics.comparison.records import PASS
from numerics.portability import assessing
from numerics.portability.assessing import NoAnswerError, OnCuda, Trial
from numerics.portability.records import Finding
from numerics.portability.variants import Variant
from numerics.portability.watching import Touched, Watch
from numerics.program.graph import Program
from numerics.program.running import Runner
from numerics.simulation.device import Device
from numerics.simulation.engine import Simulation
from numerics.simulation.simulating import evidence_of


def trial_of(passed: bool, simulation: Simulation) -> Trial:
    rules = {rule.origin: rule for rule in simulation.device.policy.rules}
    uses = {
        use: tuple(evidence_of(rules[each]) for each in origins) for use, origins in simulation.uses.items()
    }
    return Trial(passed, uses, frozenset(simulation.unmodelled))


class CapturedCase:
    def __init__(
        self,
        program: Program,
        judges: Sequence[OutputJudge],
        executor: Executor,
        cuda: Device,
        recorded: Backend | None = None,
    ) -> None:
        """`recorded` is a recording of CUDA, which stands in for a missing GPU before the simulation does."""
        self._program, self._judges, self._executor, self._cuda = program, judges, executor, cuda
        self._recorded = recorded

    def _run(self, backend: Backend) -> Ran | Stopped:
        return replace(self._executor, backend=backend).run(self._program)

    def _passes(self, backend: Backend, ran: Ran | Stopped | None = None) -> bool:
        ran = ran or self._run(backend)
        if isinstance(ran, Stopped):
            raise NoAnswerError(f"{backend.label} gave no result: {ran.reason}", backend.basis)
        return all(
            judge.judge(output).verdict == PASS
            for judge, output in zip(self._judges, ran.outputs, strict=True)
        )

    def _rerun(self, variant: Variant) -> Trial:
        if variant.spoilt:  # A case is always judged on its values.
            return Trial(False)
        backend = Sim("sim:pytorch-cuda", self._cuda, adjust=variant.adjustment(), only=variant.only)
        passed = self._passes(backend)
        assert backend.simulation is not None
        return trial_of(passed, backend.simulation)

    @cached_property
    def _on_cpu(self) -> tuple[bool, Touched]:
        passed = self._passes(Cpu())
        with Watch(self._cuda) as watch:
            Runner().run(self._program)
        return passed, watch.touched

    def finding(self, question: str) -> Finding:
        """`question` is `portability` or `sensitivity`."""
        try:
            if question == "sensitivity":
                return assessing.sensitivity(*self._on_cpu, self._rerun)
            return self._portability()
        except NoAnswerError as error:
            return error.finding()

    def _portability(self) -> Finding:
        real = self._recorded if Cuda().unavailable() else Cuda()
        if real is None:
            return assessing.portability(*self._on_cpu, self._rerun)
        ran = self._run(real)
        if real is self._recorded and isinstance(ran, Stopped) and ran.stage == "load":
            finding = assessing.portability(*self._on_cpu, self._rerun)
            unused = f"CUDA was simulated, since {ran.reason}"
            return replace(finding, reason="; ".join(filter(None, (finding.reason, unused))))
        return assessing.portability(*self._on_cpu, self._rerun, OnCuda(self._passes(real, ran), real.basis))
