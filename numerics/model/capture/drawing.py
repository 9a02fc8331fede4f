"""Running a torch model with shared numbers in the place of those that it draws."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from numerics._support.torch_internals import (
    Args,
    DispatchMode,
    Kwargs,
    OpOverload,
    decomposed,
    is_mutating,
    named_arguments,
    with_arguments,
    without_dispatch_modes,
)
from numerics.model.program.draws import NORMAL, UNIFORM, Stream
from numerics.model.program.program import is_random
from numerics.model.program.state import seeded

_INTEGER = "integer"
_OF_INTEGERS = ("randint", "randint_like", "randperm", "random")
_OF_FLOATS = "randn randn_like normal normal_functional rand rand_like uniform exponential bernoulli".split()  # noqa: SIM905


class SharedDraws(DispatchMode):
    """For one call. Each random op becomes plain arithmetic on constants. Any that cannot is left alone."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed, self._counts = seed, Counter[str]()
        self.draws: list[tuple[str, int]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        may_draw = isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags
        if not may_draw or "out" in kwargs or not is_random(op, given := named_arguments(op, args, kwargs)):
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__.removesuffix("_")
        if name == "native_dropout":
            kept = self._next(UNIFORM, args[0], is_coarse=True) < 1 - given["p"]
            return args[0] * kept * (1 / (1 - given["p"]) if given["p"] < 1 else 0.0), kept
        if name == "multinomial" and (given["num_samples"] == 1 or not given["replacement"]):
            return (args[0] / -self._next(UNIFORM, args[0]).log()).topk(given["num_samples"]).indices
        if name in _OF_INTEGERS:
            value = self._integers(op, args, kwargs, "generator" in given)
        elif name in _OF_FLOATS and not (like := _plain_result(op, args, kwargs)).is_complex():
            value = self._floats(name, given, like).to(like.dtype)
        else:
            parts = decomposed(self, op, args, kwargs)
            return op(*args, **kwargs) if parts is NotImplemented else parts
        return args[0].copy_(value) if is_mutating(op) else value

    def _stream(self, kind: str, count: int) -> Stream:
        self.draws.append((kind, count))
        self._counts[kind] += 1
        return Stream(kind, self._counts[kind] - 1)

    def _next(self, kind: str, like: Tensor, is_coarse: bool = False) -> Tensor:
        return self._stream(kind, like.numel()).drawn(self._seed, like.shape, is_coarse)

    def _floats(self, name: str, given: dict[str, Any], like: Tensor) -> Tensor:
        if name == "bernoulli":
            rate = given["p"] if "p" in given else given["self"]
            return self._next(UNIFORM, like, is_coarse=not isinstance(rate, Tensor)) < rate
        if name == "exponential":
            return self._next(UNIFORM, like).log() / -given["lambd"]
        if name == "uniform":
            return self._next(UNIFORM, like) * (given["to"] - given["from"]) + given["from"]
        if name.startswith("normal"):
            return self._next(NORMAL, like).to(like.dtype) * given["std"] + given["mean"]
        return self._next(NORMAL if name.startswith("randn") else UNIFORM, like)

    def _integers(self, op: OpOverload, args: Args, kwargs: Kwargs, has_generator: bool) -> Tensor:
        args, kwargs = with_arguments(op, args, kwargs, **({"generator": None} if has_generator else {}))
        with seeded(self._stream(_INTEGER, 0).seed(self._seed)):
            return _plain_result(op, args, kwargs)


def _plain_result(op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
    """What the op itself gives. No trace sees it, and it writes to no argument."""
    with without_dispatch_modes():
        result: Tensor = op(*((args[0].clone(), *args[1:]) if is_mutating(op) else args), **kwargs)
    return result


def share_draws(model: nn.Module, seed: int, heard: Callable[[SharedDraws], None] | None = None) -> nn.Module:
    """Have each call of this private copy of a model use the shared numbers."""
    forward = model.forward

    def sharing(*args: Any, **kwargs: Any) -> Any:
        mode = SharedDraws(seed)
        if heard:
            heard(mode)
        with mode:
            return forward(*args, **kwargs)

    model.forward = sharing
    return model
