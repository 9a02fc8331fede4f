"""A quantised torch candidate, called with some or all of its quantisers left out."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.quantised import QUANTISED
from numerics._support.torch_internals.dynamo import CompileExclusions
from numerics.comparison.alignment import aligned
from numerics.comparison.callers import build_request
from numerics.comparison.calls import Call, Calls
from numerics.model.quantised.eager.trials import CallableTrials
from numerics.model.quantised.records import Audit, Operand, QuantisedOp
from numerics.model.runs import Run, Stopped
from numerics.reference.judge.records import Result
from numerics.runners.backends.base import CallableBackend
from numerics.runners.candidates.builder import Builder, GivenCallable
from numerics.runners.runner import Runner
from numerics.runners.sessions.callables import CallableSession


class TrialError(Exception):
    """The candidate does not run with its ops in float."""


class LocalBuild:
    """The candidate, built again in this process, where its calls can be followed."""

    def __init__(self, runner: Runner, calls: Calls, dtype: str) -> None:
        backend, source = runner.backend, calls.first.source
        assert isinstance(backend, CallableBackend)
        request = build_request(runner, calls, source.original, CompileExclusions())
        self._request = replace(request, is_quantised=False)
        built = CallableSession(backend, self._request, runner.progress).built()
        if isinstance(built, Stopped):
            raise TrialError(built.reason)
        self.built = built
        self.trials = CallableTrials(built, source.target.model, source.original, dtype in QUANTISED)

    def call(self, function: Callable[..., Any], call: Call, is_audited: bool = False) -> Run:
        request = replace(self._request, is_quantised=is_audited)
        run = CallableSession(GivenCallable(function), request, lambda stage: None).run(call.sample)
        if isinstance(run, Stopped):
            raise TrialError(run.reason)
        return run

    def ops(self, call: Call, in_float: bool = False) -> dict[QuantisedOp, list[Operand]]:
        self.call(self.trials.variant(lambda op: in_float), call)
        return self.trials.operands

    def audit(self, call: Call) -> Audit | None:
        with contextlib.suppress(TrialError), torch.compiler.set_stance("force_eager"):
            return self.call(self.built, call, is_audited=True).audit
        return None


def with_unquantised(run: Run, result: Result, call: Call, runner: Runner, calls: Calls) -> Run | None:
    """The run with what it gives unquantised, where that decides who is to blame for a missed gate."""
    is_open = any(output.adequate is False and output.conformant is False for output in result.outputs)
    if not (
        is_open
        and run.audit
        and not run.audit.kernel_faults
        and isinstance(runner.backend, Builder | GivenCallable)
    ):
        return None
    reference = call.checked_reference()
    program = reference.prepared_for(runner).expectation.program
    try:
        local = LocalBuild(runner, calls, result.dtype)
        variant = local.trials.variant(lambda op: True)
        outputs = aligned(local.call(variant, call), reference, program, GivenCallable(variant)).outputs
    except TrialError:
        return None
    pairs = zip(program.output_names, outputs, run.outputs, strict=True)
    shown = {
        name: value
        for name, value, own in pairs
        if isinstance(value, Tensor) and isinstance(own, Tensor) and value.shape == own.shape
    }
    return replace(run, audit=replace(run.audit, unquantised=shown)) if local.trials.operands else None
