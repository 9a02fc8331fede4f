"""Random numbers as another device draws them: from the same seed, the same distribution and other values."""

from dataclasses import replace
from typing import Any

import torch

from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics._support.torch_internals.dispatch_table import is_default_generator
from numerics.pytest_plugin.portability.placement import caller_may_choose_device
from numerics.pytest_plugin.portability.records import Objection

_OTHER_NUMBERS = Objection(
    "draws other numbers from the same seed on CUDA",
    "draw on the CPU with a torch.Generator() and move the result, or assert what holds for any numbers",
    "ATen/CPUGeneratorImpl.h has a Mersenne Twister, and ATen/cuda/CUDAGeneratorImpl.h has Philox",
)


def _generator(args: Args, kwargs: Kwargs) -> torch.Generator | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)), None)


def other_stream(args: Args, kwargs: Kwargs, is_placed: bool) -> Objection | None:
    """Why a draw differs on CUDA. None where its generator is the CPU's on any machine."""
    generator = _generator(args, kwargs)
    if generator is not None and (not is_placed or is_default_generator(generator)):
        return None
    return replace(_OTHER_NUMBERS, is_certain=is_placed and not caller_may_choose_device())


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
