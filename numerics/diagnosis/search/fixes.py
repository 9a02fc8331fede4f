"""A plan as a policy file, checked as its user will check it."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import tomlkit

from numerics.comparison.calls import Calls
from numerics.comparison.checker import RunnerResult, check_calls
from numerics.comparison.exploring.explorer import explored
from numerics.comparison.reference import Reference
from numerics.diagnosis.records import Fix, FixedOp
from numerics.diagnosis.search.plans import EAGER, Plan
from numerics.diagnosis.search.structures import Structures
from numerics.model.casts.kept_ops import is_cast
from numerics.model.program.nodes import info, is_op, op_of
from numerics.model.source import Rewritten
from numerics.policy.load import load_policy
from numerics.policy.lookup import Policy
from numerics.policy.schema import shipped_policies
from numerics.policy.scopes import in_scope_of
from numerics.policy.views import to_toml
from numerics.reference.judge.records import PASS
from numerics.runners.runner import Runner


@dataclass(frozen=True)
class Verifier:
    """Checks a fix of any kind on every call, through `compare`'s own path."""

    calls: Calls
    case: str
    folder: Path | None = None
    """Where the fix's `extends` must hold from."""
    diagnosed: int = 0
    """The index of the sample that the search starts from."""
    seed: int = 1
    """It is added to the request's, so that a fix meets other calls than those that it was found on."""
    broken: list[RunnerResult] = field(default_factory=list)
    """The checks that passed on the samples, and failed on an explored call."""

    def check(self, runner: Runner) -> RunnerResult:
        judged = explored(check_calls(self.calls, runner, self.case), self.calls.request.seed + self.seed)
        self.broken.extend([judged] if judged.found else [])
        return judged

    def __call__(self, plan: Plan, minimal: bool, reference: Reference, runner: Runner) -> Fix:
        return self.checked(plan, minimal, reference, runner)[0]

    def checked(
        self, plan: Plan, minimal: bool, reference: Reference, runner: Runner
    ) -> tuple[Fix, RunnerResult]:
        """The plan as a policy, read back from a file."""
        runner.progress("checking the fix")
        tables = reference.prepared_for(runner).rewritten.program.derived(Structures).tables(plan)
        text = to_toml(f"A fix for {self.case}.", _extends(runner.policy, self.folder), tables)
        policy = policy_of(text, runner.policy)
        judged = self.check(replace(runner, policy=policy))
        after = replace(judged.result, applied=())
        ops = fixed_ops(reference.prepared(policy, runner.backend.name).rewritten)
        modules = tuple(sorted(rule.module for rule in plan if not rule.op and rule.action != EAGER))
        return Fix(ops, modules, after.verdict == PASS, minimal, after, text, exclusions(ops)), judged


def _extends(base: Policy, folder: Path | None) -> str:
    if base.name in shipped_policies():
        return base.name
    return os.path.relpath(base.path, folder.resolve()) if folder else str(base.path)


def policy_of(text: str, base: Policy) -> Policy:
    """The policy of a fix that extends `base`, for whichever folder its text was written."""
    document = tomlkit.parse(text)
    document["extends"] = _extends(base, None)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "fix.toml").write_text(tomlkit.dumps(document), encoding="utf-8")
        return in_scope_of(base, load_policy(path))


def fixed_ops(rewritten: Rewritten) -> tuple[FixedOp, ...]:
    if rewritten.program.file:
        return tuple(
            FixedOp(at.op_type, details.module, details.file, details.line, action, at.name)
            for details, action in rewritten.nodes.items()
            if (at := details.onnx)
        )
    return tuple(
        FixedOp(op_of(node), info(node).module, info(node).file, info(node).line, action)
        for node, action in rewritten.changed.items()
        if is_op(node) and (action == EAGER or not is_cast(node))
    )


def exclusions(ops: Sequence[FixedOp]) -> tuple[str, ...]:
    return tuple(f"^{re.escape(op.node)}$" for op in ops if op.node and op.action != EAGER)
