"""What a sound backend would give: each op computed wide, then rounded to the policy's formats."""

from typing import Any

import torch
from torch import Tensor, fx

from numerics._formats import format_of
from numerics._tensors import is_inexact
from numerics._torch import Args, Kwargs, OpOverload
from numerics.policy.lookup import Policy
from numerics.policy.ops import EXACT_CLASSES
from numerics.program.graph import Program, info, site_of
from numerics.program.running import Runner
from numerics.reference.replay import Replay
from numerics.reference.spreads.spread import size_of
from numerics.reference.truth import index_arithmetic
from numerics.simulation.factors import round_factors
from numerics.simulation.nodes import as_declared, run_as_written
from numerics.simulation.rounding import ulp


class Baseline(Runner):
    """Rounds each op's exact result once."""

    def __init__(self, program: Program, policy: Policy, backend: str | None) -> None:
        self.policy, self.backend = policy, backend
        self._as_written = index_arithmetic(program)

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if node in self._as_written:
            return run_as_written(node, args, kwargs)
        tolerance = self.policy.tolerance_at(site_of(node, self.backend))
        if tolerance.tf32:
            args, kwargs = round_factors(op, args, kwargs, "tf32")
        return as_declared(node, self.result(Replay(node, args, kwargs, tolerance)))

    def result(self, replay: Replay) -> Any:
        return replay.value


class Draw(Baseline):
    """One of the many results that sound backends give: each op errs at random, as its error model expects.

    The baseline alone may be nearly exact by luck, and knows nothing of what an accumulator loses.
    """

    def __init__(
        self, program: Program, policy: Policy, backend: str | None, seed: int, gain: float = 1
    ) -> None:
        super().__init__(program, policy, backend)
        self._generator = torch.Generator().manual_seed(seed)
        self._gain = gain

    def result(self, replay: Replay) -> Any:
        tolerance = replay.tolerance
        if tolerance.kind != "override" and tolerance.op_class in (*EXACT_CLASSES, "random"):
            return replay.value
        noisy = [
            each + self._gain * self._error(replay, index) if is_inexact(each) else each
            for index, each in enumerate(replay.results)
        ]
        return noisy if info(replay.node).several else next(iter(noisy), None)

    def _error(self, replay: Replay, index: int) -> Tensor | complex:
        error = self._real_error(replay, index)
        return error + 1j * self._real_error(replay, index) if replay.results[index].is_complex() else error

    def _real_error(self, replay: Replay, index: int) -> Tensor | float:
        exact, dtype = replay.results[index], info(replay.node).dtypes[index]
        if dtype is None or (form := format_of(dtype)) is None:
            return 0.0
        size = size_of(exact)
        uniform = torch.rand(exact.shape, generator=self._generator, dtype=torch.float32).double() - 0.5
        if replay.tolerance.kind == "override":
            return uniform.sign() * replay.allowed(index) / self.policy.tables["conformance.factor"].value
        deviation = replay.deviation(index, dtype)
        # Noise of up to half a step makes the rounding stochastic. A result that needs none gets none.
        inexact = form.name == "float64" or exact.to(dtype) != exact
        error = uniform * ulp(size, form) * inexact
        if isinstance(deviation, Tensor) or deviation:
            normal = torch.randn(exact.shape, generator=self._generator, dtype=torch.float32)
            error = error + (normal * deviation).nan_to_num_(0, 0, 0)
        return error
