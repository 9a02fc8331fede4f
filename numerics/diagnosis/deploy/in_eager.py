"""Holding the user's own code against the gate, with no graph in between."""

import warnings
from dataclasses import replace

import torch
from torch import nn

from numerics._support.formats.precision import AS_IS, Precision
from numerics.comparison.reference import Reference
from numerics.diagnosis.records import AsPatched
from numerics.diagnosis.search.minimise import Outcome
from numerics.model.capture.eager import run_eagerly
from numerics.model.casts.patching.patch import patch
from numerics.model.program.outputs import is_returned
from numerics.model.target import Target
from numerics.reference.expectation import Expectation
from numerics.reference.judge.judge import gate_error
from numerics.runners.runner import Runner


def eager_outcome(target: Target, precision: Precision, expectation: Expectation) -> Outcome:
    """What it returns is judged. Whatever else the graph gives is taken to be right."""
    given = run_eagerly(target, expectation.seed, precision).outputs
    outputs = [
        given.get(name)
        if is_returned(name)
        else expectation.truth.outputs[name].value.to(expectation.lineage[name].dtype)
        for name in expectation.program.output_names
    ]
    error, adequate = gate_error(expectation, outputs)
    return Outcome(adequate, error)


def patched_run(reference: Reference, fixed: Runner) -> tuple[nn.Module, AsPatched]:
    """`patch` under the executor's policy, and how it does. Raises `NumericsError` as `patch` does."""
    source = reference.source
    with warnings.catch_warnings(action="ignore"):
        model = patch(source.target.model, fixed.policy, dtype=source.dtype, backend=fixed.backend.name)
        outcome = eager_outcome(
            replace(source.target, model=model), AS_IS, reference.prepared_for(fixed).expectation
        )
    size = weight_bytes(model) / (weight_bytes(source.target.model) or 1)
    return model, AsPatched(outcome.passed, outcome.error, size)


def wide_share(model: nn.Module, dtype: str) -> float:
    """Of its floating weights, the share that is wider than `dtype`."""
    weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    wide = sum(weight.numel() for weight in weights if weight.itemsize > getattr(torch, dtype).itemsize)
    return wide / (sum(weight.numel() for weight in weights) or 1)


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in (*model.parameters(), *model.buffers()))
