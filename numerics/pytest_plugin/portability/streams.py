"""Random numbers as another device draws them: from the same seed, the same distribution and other values."""

from typing import Any

import torch

from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics._support.torch_internals.dispatch_table import is_default_generator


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
