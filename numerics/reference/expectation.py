"""Everything that a backend's outputs are held against, computed once and only when asked for."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx

from numerics._formats import FLOATS, FORMATS
from numerics.policy.lookup import Policy
from numerics.policy.ops import EXACT_CLASSES
from numerics.program.graph import Program, float_dtypes, info, is_op, op_of, source_of
from numerics.reference.baseline import Baseline, Draw
from numerics.reference.ties import Selection
from numerics.reference.truth import Truth


@dataclass(frozen=True)
class Expected:
    """The truth of one output."""

    value: Tensor
    selection: Selection | None = None
    """Set where the output is indices that may break ties in any way."""


@dataclass(frozen=True)
class Truths:
    outputs: dict[str, Expected]
    unlifted: tuple[str, ...]

    @classmethod
    def of(cls, program: Program) -> "Truths":
        truth = Truth(program)
        values = truth.outputs()
        outputs = {
            name: Expected(
                value, truth.selections.get(source_of(node)) if value.dtype == torch.int64 else None
            )
            for (name, value), node in zip(values.items(), program.outputs, strict=True)
        }
        return cls(outputs, tuple(sorted(truth.unlifted)))


@dataclass(frozen=True)
class Lineage:
    """What went into one output of the program that runs."""

    dtype: torch.dtype
    gate: str
    """The narrowest dtype that it was computed in."""
    exact: bool
    """Whether no op on its way does arithmetic."""


class Sound:
    """The outputs that sound backends give for one program under one policy."""

    def __init__(self, program: Program, policy: Policy, backend: str | None, seed: int) -> None:
        self.program, self.policy, self._backend, self._seed = program, policy, backend, seed
        self.lineage = _lineages(program, policy)
        self._runs: dict[tuple[int, float] | None, dict[str, Tensor] | None] = {}

    def baseline(self) -> dict[str, Tensor]:
        if None not in self._runs:
            self._runs[None] = self._run(Baseline(self.program, self.policy, self._backend))
        return self._runs[None] or {}

    def draws(self, count: int, gain: float = 1) -> list[dict[str, Tensor]]:
        """Up to `count` draws. One whose noise trips a check in the program is left out."""
        for index in range(count):
            if (index, gain) not in self._runs:
                # Far from the user's seed, so that the noise is not a copy of inputs made from it.
                seed = (self._seed + 0x9E3779B9 * (index + 1)) % 2**63
                try:
                    self._runs[index, gain] = self._run(
                        Draw(self.program, self.policy, self._backend, seed, gain)
                    )
                except (RuntimeError, IndexError):
                    self._runs[index, gain] = None
        return [run for index in range(count) if (run := self._runs[index, gain]) is not None]

    def _run(self, runner: Baseline) -> dict[str, Tensor]:
        return dict(zip(self.program.output_names, runner.run(self.program), strict=True))


def _lineages(program: Program, policy: Policy) -> dict[str, Lineage]:
    def narrowest(names: list[str]) -> str:
        name = min(names, key=lambda each: FORMATS[each].precision)
        return name if name in FLOATS else "bfloat16"

    gates: dict[fx.Node, str] = {}
    inexact: set[fx.Node] = set()
    for node in program.nodes[:-1]:
        computes = is_op(node) and policy.class_of(op_of(node)) not in EXACT_CLASSES
        own = float_dtypes(node) if computes else []
        gates[node] = narrowest([program.dtype, *own, *(gates[each] for each in node.all_input_nodes)])
        if own or any(each in inexact for each in node.all_input_nodes):
            inexact.add(node)
    return {
        name: Lineage(
            info(node).dtypes[0] or torch.float64,
            narrowest([gates[node], *float_dtypes(node)]),
            node not in inexact,
        )
        for name, node in zip(program.output_names, program.outputs, strict=True)
    }
