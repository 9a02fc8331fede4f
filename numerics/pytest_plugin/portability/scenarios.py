"""The arithmetics that a test is run under again."""

import math
from dataclasses import dataclass, replace

from numerics._support.formats.floats import name_of
from numerics._support.tensors import tensors_in
from numerics.policy.arithmetic import Arithmetic
from numerics.policy.ops import SUMMING, op_class
from numerics.pytest_plugin.portability.streams import Draw
from numerics.runners.simulation.device import Device
from numerics.runners.simulation.engine import Adjustment
from numerics.runners.simulation.interception import Use
from numerics.runners.simulation.kernels.call import OpCall

_MOST_PRODUCTS = 1 << 26
"""Past this many multiplications in one run, products keep the order of the BLAS, which is far faster."""


@dataclass(frozen=True)
class Scenario:
    """Simulated CUDA, with some change to it."""

    order: str | None = None
    narrowed: str | None = None
    """Sums of this dtype get an accumulator that is too narrow."""
    exact: bool = False
    """Each op rounds only its result."""
    spoilt: bool = False
    """The ops give NaN, which any test of their values notices."""
    chosen: bool = False
    """The device takes each choice that its policy leaves open, and even a few atomics race anew."""
    screens: bool = False
    """Each element of a sum takes the order that moves it furthest, so one pass stands for all orders."""
    refuses: bool = True
    """A call that CUDA refuses raises."""
    mirrored: bool = False
    """A decomposition with many right answers gives a third."""
    stream: int = 0
    """Where set, random numbers come from this other stream, and the arithmetic is the CPU's."""
    draws: tuple[Draw, ...] | None = None
    """With `stream`, those of an earlier rerun. Only random ops are then intercepted, which is far faster."""
    only: frozenset[Use] | None = None
    """Where set, all other ops run on the CPU's own kernels."""

    def device(self, cuda: Device) -> Device:
        return replace(cuda, choices=frozenset(cuda.policy.choices())) if self.chosen else cuda

    def adjustment(self) -> Adjustment:
        """For one run, since it counts the products that it has reordered."""
        left = float(_MOST_PRODUCTS)

        def adjust(call: OpCall) -> Arithmetic:
            nonlocal left
            how, cost = self._changed(call), _multiplications(call)
            if cost > left:
                return replace(how, order=call.how.order)
            left -= cost
            return how

        return adjust

    def _changed(self, call: OpCall) -> Arithmetic:
        how, kind = call.how, op_class(str(call.op))
        if self.exact:
            return Arithmetic(accumulate="float64")
        if kind not in SUMMING:
            return how
        if self.narrowed == name_of(call.dtype):
            how = replace(how, accumulate=too_narrow(self.narrowed))
        elif self.order is None or (self.order == "shuffled" and kind != "scatter"):  # Only atomics race.
            return how
        return replace(how, order=self.order or "sequential", variance="two_pass")


CUDA = Scenario()
CONTROL = Scenario(only=frozenset())
"""Nothing is simulated, so only a flaky test can change its outcome."""
CHOSEN = Scenario(chosen=True)
EXACT = Scenario(exact=True, refuses=False)
MIRRORED = Scenario(mirrored=True)
STREAMS = tuple(Scenario(stream=stream) for stream in (1, 2, 3))
SCREEN = Scenario("sequential", screens=True)
ORDERS = tuple(Scenario(order) for order in ("sequential", "pairwise", "shuffled"))


def too_narrow(dtype: str) -> str:
    return {"float64": "float32", "float32": "float16"}.get(dtype, dtype)


def _multiplications(call: OpCall) -> float:
    tensors, kind = tensors_in(call.args), op_class(str(call.op))
    if kind == "matmul":
        return tensors[-2].numel() * (tensors[-1].shape[-1] if tensors[-1].ndim > 1 else 1)
    if kind == "convolution":
        return tensors[0].numel() / tensors[0].shape[1] * tensors[1].numel() / math.prod(call.given["stride"])
    return tensors[0].numel() * tensors[1].shape[-2] if kind == "attention" else 0
