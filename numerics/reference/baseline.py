"""What a sound backend would give: each op computed wide, then rounded to the policy's formats."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import call_op
from numerics._support.formats.floats import format_of
from numerics._support.formats.rounding import ulp
from numerics._support.tensors import is_inexact, results_of
from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import info, site_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.policy.lookup import Policy
from numerics.policy.ops import EXACT_CLASSES
from numerics.reference.decisions import DecidingCall, decision_keys
from numerics.reference.exact_op import ExactOp
from numerics.reference.factors import round_factors
from numerics.reference.spreads.spread import size_of
from numerics.reference.truth import index_arithmetic
from numerics.reference.wide_nodes import as_declared, run_as_written

Weighed = dict[str, list[Tensor]]
"""The tensors that each discrete decision was given."""


@dataclass(frozen=True)
class SoundRun:
    """The outputs of the baseline or of one draw."""

    outputs: dict[str, Tensor]
    weighed: Weighed = field(default_factory=dict)
    flips: int = 0
    """How many of its own decisions differ from the truth's."""
    overflowed: bool = False
    """Whether a finite value was too large for its dtype."""


def overflows(stored: Any, exact: Any) -> bool:
    """Whether a cast has made infinities of finite values."""
    if not isinstance(stored, Tensor) or not stored.is_floating_point() or stored.dtype == exact.dtype:
        return False
    if stored.itemsize == 1 or stored.layout != torch.strided or not stored.numel():
        return False
    return not all(map(math.isfinite, stored.aminmax())) and bool((stored.isinf() & exact.isfinite()).any())


def _in_range(stored: Tensor, exact: Tensor) -> Tensor:
    """In float64, with the digits of `stored`'s dtype and the range of `exact`'s."""
    fraction, exponent = exact.double().frexp()
    return torch.where(stored.isinf(), fraction.to(stored.dtype).double().ldexp(exponent), stored.double())


class Baseline(Interpreter):
    """Rounds each op's exact result once."""

    def __init__(self, program: Program, policy: Policy, backend: str | None) -> None:
        self.policy, self.backend = policy, backend
        self._as_written = program.derived(index_arithmetic)
        self._keys: dict[fx.Node, str] = {}
        self._outcomes: Mapping[str, Tensor] = {}
        self._weighed: Weighed = {}
        self._hold, self._flips = False, 0
        self._overflowed, self.keeps_range = False, False
        """With `keeps_range`, a value that is too large for its dtype loses only its digits."""
        self.uncast: Mapping[fx.Node, Tensor] = {}
        """The inputs and weights that their cast overflowed, as they were before it."""
        self.narrow_sums = True
        """Whether products get the 16-bit sums in blocks that the policy allows."""

    def beside(
        self, program: Program, sample: Sample, outcomes: Mapping[str, Tensor], hold: bool
    ) -> SoundRun:
        """Run the program, and count the decisions that differ from `outcomes`. `hold` overrules those."""
        self._keys = program.derived(decision_keys, self._as_written) if outcomes else {}
        self._outcomes, self._hold, self._flips, self._weighed = outcomes, hold, 0, {}
        values = self.run(program, sample.tensors)
        return SoundRun(
            dict(zip(program.output_names, values, strict=True)),
            self._weighed,
            self._flips,
            self._overflowed or bool(self.uncast),
        )

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if node in self._as_written:
            return run_as_written(node, args, kwargs)
        tolerance = self.policy.presumed_at(site_of(node, self.backend))
        tolerance = tolerance if self.narrow_sums else tolerance.with_wide_sums()
        if tolerance.tf32:
            args, kwargs = round_factors(op, args, kwargs, "tf32")
        exact_op = ExactOp(node, args, kwargs, tolerance)
        key, call = self._keys.get(node), DecidingCall(op, args, kwargs)
        if key and self._overrules(key, call, exact_op):
            return as_declared(node, call_op(call.result, [self._outcomes[key]], {}))
        return self._stored(node, self.result(exact_op))

    def seen(self, node: fx.Node, value: Any) -> Any:
        return _in_range(value, self.uncast[node]) if self.keeps_range and node in self.uncast else value

    def _stored(self, node: fx.Node, exact: Any) -> Any:
        stored = list(results_of(declared := as_declared(node, exact)))
        lost = [
            index
            for index, pair in enumerate(zip(stored, results_of(exact), strict=False))
            if overflows(*pair)
        ]
        self._overflowed |= bool(lost)
        if not (lost and self.keeps_range):
            return declared
        for index in lost:
            stored[index] = _in_range(stored[index], results_of(exact)[index])
        return tuple(stored) if info(node).several else stored[0]

    def _overrules(self, key: str, call: DecidingCall, exact_op: ExactOp) -> bool:
        """Note a decision, and say whether the truth's outcome takes the place of its own."""
        own, true = call.outcome(exact_op.value), self._outcomes.get(key)
        if true is None or true.shape != own.shape:
            return False
        self._weighed[key] = call.weighed
        flips = int(((own != true) & ~true.isnan()).sum())
        self._flips += flips
        return self._hold and bool(flips)

    def result(self, exact_op: ExactOp) -> Any:
        return exact_op.value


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

    def result(self, exact_op: ExactOp) -> Any:
        tolerance = exact_op.tolerance
        if tolerance.kind != "override" and tolerance.op_class in (*EXACT_CLASSES, "random"):
            return exact_op.value
        noisy = [
            value + self._gain * self._error(exact_op, index) if is_inexact(value) else value
            for index, value in enumerate(exact_op.results)
        ]
        return noisy if info(exact_op.node).several else next(iter(noisy), None)

    def _error(self, exact_op: ExactOp, index: int) -> Tensor | complex:
        error = self._real_error(exact_op, index)
        return (
            error + 1j * self._real_error(exact_op, index) if exact_op.results[index].is_complex() else error
        )

    def _real_error(self, exact_op: ExactOp, index: int) -> Tensor | float:
        exact, dtype = exact_op.results[index], info(exact_op.node).dtypes[index]
        if dtype is None or (form := format_of(dtype)) is None:
            return 0.0
        size = size_of(exact)
        uniform = torch.rand(exact.shape, generator=self._generator, dtype=torch.float32).double() - 0.5
        if exact_op.tolerance.kind == "override":
            return uniform.sign() * exact_op.allowed(index) / self.policy.tables["conformance.factor"].value
        deviation = exact_op.deviation(index, dtype)
        # Noise of up to half a step makes the rounding stochastic. A result that needs none gets none.
        inexact = form.name == "float64" or exact.to(dtype) != exact
        error = uniform * ulp(size, form) * inexact
        # Errors that a channel shares do not average out in a later mean, as independent ones do.
        if (shared := exact_op.channel_deviation(index, dtype)) is not None:
            shape = exact.shape[1], *[1] * (exact.ndim - 2)
            normal = torch.randn(shape, generator=self._generator, dtype=torch.float32)
            error = error + (normal * shared).nan_to_num_(0, 0, 0)
            deviation = (deviation**2 - shared**2).sqrt()
        if isinstance(deviation, Tensor) or deviation:
            normal = torch.randn(exact.shape, generator=self._generator, dtype=torch.float32)
            error = error + (normal * deviation).nan_to_num_(0, 0, 0)
        return error
