"""The verdicts on a captured case, which can be run again without running its test again."""

from dataclasses import replace
from functools import cached_property

from numerics.model.program.interpreter import Interpreter
from numerics.model.runs import Run, Stopped
from numerics.pytest_plugin.portability import assess
from numerics.pytest_plugin.portability.assess import NoAnswerError, OnCuda, Trial
from numerics.pytest_plugin.portability.records import PORTABLE, Assessment
from numerics.pytest_plugin.portability.scenarios import Scenario
from numerics.pytest_plugin.portability.watch import Differences, Touched, Watch
from numerics.reference.expectation import Expectation
from numerics.reference.judge.judge import judge
from numerics.reference.judge.records import FAIL
from numerics.runners.backends.base import Backend
from numerics.runners.backends.cpu import Cpu
from numerics.runners.backends.cuda import Cuda
from numerics.runners.backends.simulated import Sim
from numerics.runners.runner import Runner
from numerics.runners.simulation.device import Device
from numerics.runners.simulation.engine import Simulation
from numerics.runners.simulation.simulate import evidence_of


def trial_of(passed: bool, simulation: Simulation) -> Trial:
    rules = {rule.origin: rule for rule in simulation.device.policy.rules if rule.origin in simulation.rules}
    evidence = {origin: evidence_of(rule) for origin, rule in rules.items()}
    uses = {use: tuple(evidence[origin] for origin in origins) for use, origins in simulation.uses.items()}
    return Trial(passed, uses, frozenset(simulation.unmodelled), frozenset(use.op for use in uses))


class CapturedCase:
    """Reruns one program under each scenario."""

    def __init__(
        self,
        expectation: Expectation,
        runner: Runner,
        cuda: Device,
        recorded: Backend | None = None,
    ) -> None:
        """`recorded` is a recording of CUDA, which stands in for a missing GPU before the simulation does."""
        self._expectation, self._runner, self._cuda = expectation, runner, cuda
        self._recorded = recorded

    def _run(self, backend: Backend) -> Run | Stopped:
        return replace(self._runner, backend=backend).run(self._expectation.program, self._expectation.sample)

    def _passes(self, backend: Backend, run: Run | Stopped | None = None) -> bool:
        run = run or self._run(backend)
        if isinstance(run, Stopped):
            raise NoAnswerError(f"{backend.label} gave no result: {run.reason}", backend.facts.basis)
        return judge(self._expectation, run).verdict != FAIL

    def _rerun(self, scenario: Scenario) -> Trial:
        if scenario.spoilt:  # A case is always judged on its values.
            return Trial(False)
        device = scenario.device(self._cuda)
        backend = Sim("sim:pytorch-cuda", device, adjust=scenario.adjustment(), only=scenario.only)
        passed = self._passes(backend)
        assert backend.simulation is not None
        return trial_of(passed, backend.simulation)

    @cached_property
    def _watch(self) -> Watch:
        with Watch(Differences(self._cuda)) as watch:
            Interpreter().run(self._expectation.program, self._expectation.sample.tensors)
        return watch

    @cached_property
    def _on_cpu(self) -> tuple[bool, Touched]:
        return self._passes(Cpu()), self._watch.touched

    def _simulated(self) -> Assessment:
        finding = assess.portability(*self._on_cpu, self._rerun)
        if finding.verdict == PORTABLE and self._watch.refused:
            return assess.doubted(*next(iter(self._watch.refused.items())))
        return finding

    def finding(self, question: str) -> Assessment:
        """`question` is `portability` or `sensitivity`."""
        try:
            if question == "sensitivity":
                return assess.sensitivity(*self._on_cpu, self._rerun)
            return self._portability()
        except NoAnswerError as error:
            return error.finding()

    def _portability(self) -> Assessment:
        real = self._recorded if Cuda().unavailable() else Cuda()
        if real is None:
            return self._simulated()
        run = self._run(real)
        if real is self._recorded and isinstance(run, Stopped) and run.stage == "load":
            finding = self._simulated()
            unused = f"CUDA was simulated, since {run.reason}"
            return replace(finding, reason="; ".join(filter(None, (finding.reason, unused))))
        return assess.portability(
            *self._on_cpu, self._rerun, OnCuda(self._passes(real, run), real.facts.basis)
        )
