"""Checking a fix in the way that its user is told to deploy it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from numerics._support.errors import NumericsError, OpError, summarize
from numerics._support.formats.floats import HALVES
from numerics._support.formats.precision import AS_IS, Precision
from numerics.comparison.check import check
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.diagnosis.deploy.all_wide import is_all_wide
from numerics.diagnosis.records import APPLY_POLICY, BY_HAND, FILE, PATCH, Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier, policy_of
from numerics.diagnosis.search.plans import EAGER, FixRule, Plan
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.copier import Copier
from numerics.model.capture.drawing import share_draws
from numerics.model.capture.eager import run_eagerly
from numerics.model.capture.flat import copied_sample
from numerics.model.casts.apply_policy import apply_policy
from numerics.model.casts.patching.patch import patch
from numerics.model.drawing_source import with_shared_draws
from numerics.model.source import Source, open_source
from numerics.policy.catalog.backends import Facts
from numerics.policy.lookup import Policy
from numerics.policy.rules import Rule
from numerics.reference.judge.claims import OPS_CLAIM
from numerics.reference.judge.records import PASS, Result
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.cpu import Cpu
from numerics.runners.candidates.base import Candidate
from numerics.runners.runner import Runner


def with_deployable_fix(
    diagnosis: Diagnosis, reference: Reference, runner: Runner, verify: Verifier
) -> Diagnosis:
    """The diagnosis with a fix that holds as it is deployed, or with none and the reason.

    Its fix was checked as a policy, on `runner`, which has the user's own. Where `patch` cannot keep
    single ops wide, their modules are kept whole.
    """
    if not (fix := diagnosis.fix) or not fix.verified:
        return diagnosis
    way = _way(fix, reference.source)
    if not (obstacle := _obstacle(fix, way, reference, runner, verify)):
        return replace(diagnosis, fix=replace(fix, deployed_by=way))
    if way == PATCH and (plan := _whole_modules(fix)):
        try:
            whole = verify(plan, False, reference, runner)
        except NoReferenceError:
            whole = None
        if whole and whole.verified and not _obstacle(whole, way, reference, runner, verify):
            note = f"the fix keeps whole modules wide. With single ops, {obstacle}."
            return replace(diagnosis, fix=replace(whole, deployed_by=way)).noting(note)
    return replace(diagnosis, fix=None).noting(f"no fix was found: {obstacle}.")


def _way(fix: Fix, source: Source) -> str:
    if source.original.file or source.is_saved_graph:
        return FILE
    if not fix.modules and all(op.action == EAGER for op in fix.ops):
        return BY_HAND
    if isinstance(source.target.model, nn.Module) and not source.has_autocast:
        return APPLY_POLICY if isinstance(source.target.model, torch.jit.ScriptModule) else PATCH
    return BY_HAND if source.target.gradients else APPLY_POLICY


def _whole_modules(fix: Fix) -> Plan:
    """The modules of the fix's ops. Empty where that is the fix already, or would drop an eager rule."""
    if any(op.action == EAGER for op in fix.ops) or {op.module for op in fix.ops} <= {*fix.modules}:
        return Plan()
    wide = "float64" if any(op.action == "float64" for op in fix.ops) else "float32"
    return Plan(FixRule.of_module(name, wide) for name in (*fix.modules, *(op.module for op in fix.ops)))


def _obstacle(fix: Fix, way: str, reference: Reference, runner: Runner, verify: Verifier) -> str | None:
    """Why the fix is none. A mended file is checked where it is written."""
    fixed, actions = (
        replace(runner, policy=policy_of(fix.policy, runner.policy)),
        {op.action for op in fix.ops},
    )
    if way == FILE and EAGER in actions:
        return f"it passes only with nodes taken out of {runner.backend.name}, which a file cannot say"
    unmended = reference.prepared_for(runner).expectation
    if actions - {EAGER} and is_all_wide(reference.prepared_for(fixed).rewritten.program, unmended):
        dtype = unmended.program.dtype
        wide = "float32" if dtype in HALVES else "float64"
        return f"it passes only with everything in {wide}. Run it in {wide}, and not in {dtype}"
    if way not in (PATCH, APPLY_POLICY):
        return None
    runner.progress(f"checking the fix through {way}")
    try:
        with warnings.catch_warnings(action="ignore"):
            if way == APPLY_POLICY:
                _call_applied(reference, fixed, verify.calls.request.precision)
                return None
            result = _patched_result(reference, fixed, verify)
    except (NumericsError, CaptureError, NoReferenceError, OpError) as error:
        problem = summarize(error.__cause__ or error, 240).rstrip(".")
        return f"the captured graph can be mended, but {way} cannot deploy that: {problem}"
    if result.verdict != PASS:
        return f"the captured graph can be mended, but the patched module does not pass: {result.reason}"
    return None


def _call_applied(reference: Reference, fixed: Runner, precision: Precision) -> None:
    """It holds the very graph that passed, so it only has to be made and to take its call."""
    target = reference.source.target
    module = apply_policy(
        target.model,
        target.sample.args,
        fixed.policy,
        kwargs=target.sample.kwargs,
        dtype=precision.dtype,
        autocast=precision.autocast,
        backend=fixed.backend.name,
    )
    run_eagerly(replace(target, model=module, autocast=None, carried=()), fixed.seed)


class _Patched(Candidate):
    """What `patch` gives, in eager PyTorch on the CPU."""

    name = "patch"
    facts = Facts(isolated=False, compiles=False)
    shares_draws = True

    def __init__(self, policy: Policy, backend: str, has_gradients: bool, draws: bool) -> None:
        self._policy, self._backend, self._draws = policy, backend, draws
        self.wraps, self.casts = has_gradients, not has_gradients

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        model: nn.Module = patch(
            request.target.model, self._policy, dtype=request.dtype, backend=self._backend
        )
        return share_draws(model.cpu(), request.seed) if self._draws else model.cpu()


def _patched_result(reference: Reference, fixed: Runner, verify: Verifier) -> Result:
    """On `cpu`, of every call. Another backend is given a capture of it, on the diagnosed sample."""
    source, name = reference.source, fixed.backend.name
    fixed = replace(fixed, waivers=(*fixed.waivers, OPS_CLAIM))  # The graph's own check has judged them.
    if type(fixed.backend) is Cpu or source.target.gradients:
        patched = _Patched(fixed.policy, name, bool(source.target.gradients), bool(source.original.draws))
        return verify.check(replace(fixed, backend=patched)).result
    model = patch(source.target.model, fixed.policy, dtype=source.dtype, backend=name)
    sample = copied_sample(source.target, Copier(Precision(source.dtype)))
    captured = open_source(replace(source.target, model=model, sample=sample, carried=()), AS_IS, fixed.seed)
    captured = with_shared_draws(captured, AS_IS)
    left = replace(fixed.policy, rules=tuple(r for r in fixed.policy.rules if not _widens(r)))
    return check(reference.expectation(captured.rewritten(left, name).program, left, name), fixed).result


def _widens(rule: Rule) -> bool:
    return rule.role == "apply" and "compute" in rule.settings
