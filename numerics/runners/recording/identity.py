"""What must be the same for a recorded run to stand for a new one."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from numerics.model.program.digests import digest, graph_digest, tensors_digest, weights_digest
from numerics.model.program.nodes import op_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.policy.ops import EXACT_CLASSES, op_class
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.recording.entries import Identity, RecordedRun

_NO_PRODUCTS = EXACT_CLASSES | {"pointwise", "range", "reduction", "scan", "scatter", "norm", "softmax"}


def identify(program: Program, samples: Sequence[Sample]) -> Identity:
    return Identity(
        graph=graph_digest(program),
        loose_graph=graph_digest(program, loosely=True),
        weights=weights_digest(program),
        inputs=digest(*(tensors_digest(sample.tensors) for sample in samples)),
    )


def flags_of(options: RuntimeFlags) -> dict[str, Any]:
    return {
        "tf32_matmul": options.tf32_matmul,
        "tf32_convolution": options.tf32_convolution,
        "tf32": options.tf32,
        "half_accumulation": list(options.half_accumulation),
    }


def may_multiply(program: Program) -> bool:
    """Whether the flags, which are all about products, can reach the program."""
    return any(op_class(op_of(node)) not in _NO_PRODUCTS for node in program.ops())


def same_torch(run: RecordedRun) -> bool:
    def release(version: str) -> list[str]:
        return re.findall(r"\d+", version)[:2]

    return release(run.versions.get("torch", "")) == release(torch.__version__)


def changes(run: RecordedRun, now: Identity, flags: dict[str, Any]) -> list[str]:
    """Which of graph, weights, inputs and flags are not the recorded ones."""
    then = run.identity
    if re.fullmatch(r"(sim:)?tensorrt([@+].*)?", run.backend):  # Its builder has no such switch.
        flags = flags | {"half_accumulation": run.flags.get("half_accumulation")}
    same = {
        "graph": then.graph == now.graph or (then.loose_graph == now.loose_graph and not same_torch(run)),
        "weights": then.weights == now.weights,
        "inputs": then.inputs == now.inputs,
        "flags": run.flags.items() <= flags.items() or not run.follows_flags,
    }
    return [part for part, holds in same.items() if not holds]
