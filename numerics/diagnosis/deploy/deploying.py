"""What a user needs beside the policy: how `patch` does, a diff, and the error at each step."""

import contextlib
from dataclasses import replace

from torch import Tensor

from numerics._support.errors import NumericsError
from numerics.comparison.reference import Reference
from numerics.diagnosis.deploy.editing.change import source_change
from numerics.diagnosis.deploy.generation import generated, generates, token_drift
from numerics.diagnosis.deploy.in_eager import patched_run, wide_share
from numerics.diagnosis.records import PATCH, Diagnosis, Drift, Progression
from numerics.diagnosis.search.plans import EAGER, Plan
from numerics.model.runs import Run
from numerics.runners.backends.cpu import Cpu
from numerics.runners.runner import Runner


def with_deployment(
    diagnosis: Diagnosis,
    plan: Plan,
    reference: Reference,
    runner: Runner,
    fixed: Runner | None,
    memory: int,
) -> Diagnosis:
    """`runner` shows the fault, and `fixed` has the policy of a verified fix.

    What needs another copy of the weights is left out where they take more than `memory`.
    """
    source, fix, patched = reference.source, diagnosis.fix, None
    if source.target.gradients:
        return diagnosis
    is_small = sum(tensor.nbytes for tensor in source.original.weights.tensors()) <= memory
    may_run = is_small and source.original.file is None and not source.target.carried
    is_cast = may_run and source.narrowed is not source.original and not source.has_autocast
    if fix and fixed and may_run and all(rule.action != EAGER for rule in plan):
        fix = replace(fix, source_change=source_change(plan, reference, replace(fixed, policy=runner.policy)))
        if is_cast and fix.deployed_by == PATCH:
            runner.progress("trying patch")
            with contextlib.suppress(NumericsError):  # It has passed on its backend, which may not be eager.
                patched, run = patched_run(reference, fixed)
                # The graph also reads a table uncast where a kept op gets its rows. What ships does not.
                cost = fix.cost and replace(fix.cost, weights=wide_share(patched, source.dtype))
                fix = replace(fix, patched=run, cost=cost if run.adequate else fix.cost)
    runner.progress("following the error from step to step")
    mended, progression = fixed and replace(runner, policy=fixed.policy), None
    if is_cast and type(runner.backend) is Cpu and generates(source.target.model):
        progression = generated(reference, patched)
    return replace(diagnosis, fix=fix, progression=progression or _by_position(reference, runner, mended))


def _by_position(reference: Reference, runner: Runner, fixed: Runner | None) -> Progression | None:
    """One call of a language model scores every next token, given the true ones before it."""
    source, truths = reference.source, reference.truth.outputs
    ids = {tensor.shape for tensor in reference.sample.tensors if not tensor.is_floating_point()}
    named = (name for name in truths if "logits" in name.lower() or hasattr(source.target.model, "generate"))
    name = next((text for text in named if truths[text].value.shape[:-1] in ids), None)
    if name is None or (truth := truths[name].value).dim() != 3 or not truth.numel():
        return None

    def drift(on: Runner) -> Drift | None:
        expectation = reference.prepared_for(on).expectation
        run, program = on.run(expectation.program, expectation.sample), expectation.program
        scores = (
            dict(zip(program.output_names, run.outputs, strict=False)).get(name)
            if isinstance(run, Run)
            else None
        )
        is_alike = isinstance(scores, Tensor) and scores.shape == truth.shape
        return token_drift(scores.unbind(1), truth.unbind(1)) if scores is not None and is_alike else None

    if not (before := drift(runner)):
        return None
    return Progression("position, given the tokens before it", before, drift(fixed) if fixed else None)
