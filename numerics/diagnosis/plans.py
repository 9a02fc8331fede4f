"""A plan is a set of changes to a program. Trying one runs it on the real backend."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from numerics.backends.execution import Executor
from numerics.backends.stages import Stopped
from numerics.comparison.measuring import measure
from numerics.comparison.outputs import OutputJudge, malformed
from numerics.comparison.records import PASS
from numerics.comparison.subject import Subject
from numerics.comparison.unexported import other_path
from numerics.comparison.verdicts import failing_overrides
from numerics.policy.lookup import Policy
from numerics.policy.rules import Origin, Rule
from numerics.policy.schema import SELECTORS
from numerics.program.capture import CaptureError
from numerics.program.graph import Program, info, op_of
from numerics.reference.expectation import Sound

EAGER = "eager"


@dataclass(frozen=True, order=True)
class Change:
    """One `apply` rule. It names an op as a re-export will, or with no op, a module's own code."""

    module: str
    op: str
    occurrence: int
    action: str
    """A dtype to compute in, or `eager`."""

    @classmethod
    def of(cls, node: fx.Node, action: str) -> "Change":
        return cls(info(node).module, ".".join(op_of(node).split(".")[:2]), info(node).occurrence, action)

    @classmethod
    def of_module(cls, module: str, action: str) -> "Change":
        return cls(module, "", 0, action)

    def table(self) -> dict[str, Any]:
        """The rule as it stands in a file."""
        where = {"op": self.op, "occurrence": self.occurrence} if self.op else {"children": False}
        what = {"eager": True} if self.action == EAGER else {"compute": self.action}
        return {"role": "apply", "module": self.module, **where, **what}


Plan = frozenset[Change]


def changes(nodes: Iterable[fx.Node], action: str) -> Plan:
    return frozenset(Change.of(node, action) for node in nodes if info(node).occurrence >= 0)


def with_plan(policy: Policy, plan: Plan) -> Policy:
    layer = len(policy.files)
    rules = []
    for index, change in enumerate(sorted(plan)):
        table = change.table()
        selectors = {key: (value,) for key, value in table.items() if key in SELECTORS}
        settings: dict[str, Any] = {key: table[key] for key in ("eager", "compute") if key in table}
        rules.append(Rule("apply", selectors, settings, Origin("the fix", 0, f"rule {index + 1}"), layer))
    return replace(policy, rules=(*policy.rules, *rules))


@dataclass(frozen=True)
class Outcome:
    passed: bool
    error: float
    """The worst relative L2 over the outputs. NaN if the plan did not run."""


class Trials:
    """Runs plans, and remembers how each went."""

    def __init__(
        self, subject: Subject, executor: Executor, judges: Sequence[OutputJudge], seconds: float
    ) -> None:
        self.subject, self.executor = subject, executor
        self._judges: dict[Plan, Sequence[OutputJudge]] = {frozenset(): judges}
        self._outcomes: dict[Plan, Outcome] = {}
        self._seconds, self._spent = seconds, 0.0

    def has_time(self, plan: Plan | None = None) -> bool:
        """Whether a trial that only refines the answer may still be made."""
        return plan in self._outcomes or self._spent < self._seconds

    def program(self, plan: Plan) -> Program:
        return self.subject.captures.rewritten(
            with_plan(self.executor.policy, plan), self.executor.backend.name
        ).program

    def __call__(self, plan: Plan) -> Outcome:
        if plan not in self._outcomes:
            self.executor.progress(f"trial {len(self._outcomes) + 1}: {len(plan)} changes")
            start = time.monotonic()
            try:
                self._outcomes[plan] = self._try(plan)
            except (CaptureError, RuntimeError):  # The model's own code cannot mix these dtypes.
                self._outcomes[plan] = Outcome(False, math.nan)
            self._spent += time.monotonic() - start
        return self._outcomes[plan]

    def _try(self, plan: Plan) -> Outcome:
        program = self.program(plan)
        ways = self.executor.backend.alternatives(program).values()
        for executor in [self.executor, *(replace(self.executor, backend=each) for each in ways)]:
            if not (outcome := self._run(plan, program, executor)).passed:
                break
        return outcome

    def _run(self, plan: Plan, program: Program, executor: Executor) -> Outcome:
        ran = executor.run(program)
        if (
            isinstance(ran, Stopped)
            or program.output_names != self._judges[frozenset()][0].sound.program.output_names
        ):
            return Outcome(False, math.nan)
        error, adequate = self.adequacy(ran.outputs)
        passed = (
            adequate
            and self._conforms(plan, program, ran.outputs)
            and not failing_overrides(program, executor)
            and not other_path(program, executor)
        )
        return Outcome(passed, error)

    def adequacy(self, outputs: Sequence[Any]) -> tuple[float, bool]:
        judges, error, adequate = self._judges[frozenset()], 0.0, True
        if len(outputs) != len(judges):
            return math.inf, False
        for judge, output in zip(judges, outputs, strict=True):
            if malformed(output, judge.expected.value.shape, judge.lineage.dtype):
                return math.inf, False
            found = measure(output, judge.truth_for(output))
            error, adequate = max(error, found.relative_l2), adequate and judge.adequacy(output, found).holds
        return error, adequate

    def _conforms(self, plan: Plan, program: Program, outputs: Sequence[Any]) -> bool:
        """A plan's own baseline is costly. One that keeps more ops wide is stricter, and often will do."""
        widened = frozenset(each for each in plan if each.action != EAGER)

        def holds(judges: Sequence[OutputJudge], thorough: bool) -> bool:
            return all(
                j.judge(output, thorough).verdict == PASS for j, output in zip(judges, outputs, strict=True)
            )

        if widened not in self._judges:
            if any(other > widened and holds(judges, False) for other, judges in self._judges.items()):
                return True
            sound = Sound(program, self.executor.policy, self.executor.backend.name, self.subject.seed)
            self._judges[widened] = [
                OutputJudge(name, self.subject.truths.outputs[name], sound) for name in program.output_names
            ]
        return holds(self._judges[widened], True)
