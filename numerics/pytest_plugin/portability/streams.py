"""Random numbers as another device draws them: from the same seed, the same distribution and other values."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from numerics._support.torch_internals import Args, Kwargs, OpOverload, find_op, is_tracing
from numerics._support.torch_internals.dispatch_table import is_default_generator
from numerics._support.torch_internals.hooked_ops import HookedOps
from numerics.model.program.locations import calling_line
from numerics.policy.ops import every_op, op_class
from numerics.runners.simulation.interception import Use


class Draw(NamedTuple):
    """One call of a random op."""

    use: Use
    is_on_device: bool


def is_random(op: str) -> bool:
    return op_class(op) == "random" or (op.startswith("aten.") and "rrelu" in op and "backward" not in op)


def _generator(args: Args, kwargs: Kwargs) -> torch.Generator | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def keeps_its_stream(args: Args, kwargs: Kwargs, is_placed: bool) -> bool:
    """Whether a draw's generator is the CPU's on any machine."""
    generator = _generator(args, kwargs)
    return generator is not None and (not is_placed or is_default_generator(generator))


def redrawn(op: OpOverload, args: Args, kwargs: Kwargs, stream: int) -> Any:
    """The op's result on another stream. Equal states of the generator still give equal numbers."""
    generator = _generator(args, kwargs) or torch.default_generator
    seed = int(torch.randint(1 << 31, (), generator=generator, device="cpu"))
    state = generator.get_state()
    generator.manual_seed(seed + stream)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(state)


@functools.cache
def random_ops() -> HookedOps:
    ops = []
    for name in filter(is_random, every_op()):
        with contextlib.suppress(AttributeError):  # Another release of torch has it.
            ops.append(find_op(name))
    return HookedOps(ops)


class Redrawing:
    """A hook for `random_ops`. It cannot see where a tensor would be, so it goes by an earlier run's draws.

    Its run counts only if `made` ends up equal to those.
    """

    def __init__(self, earlier: Sequence[Draw], stream: int) -> None:
        self._earlier, self._stream = iter(earlier), stream
        self.made: list[Draw] = []

    def __call__(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if is_tracing():
            return op(*args, **kwargs)
        earlier = next(self._earlier, None)
        self.made.append(Draw(Use(str(op), "", *calling_line()), earlier is None or earlier.is_on_device))
        return redrawn(op, args, kwargs, self._stream) if self.made[-1].is_on_device else op(*args, **kwargs)
