"""A model that does not generate itself, but whose forward has one of its modules decode."""

import contextlib
from dataclasses import replace
from typing import Any

from torch import nn

from numerics._support.formats.precision import AS_IS
from numerics.comparison.decoding.replies import plain_copier, running_plainly
from numerics.comparison.reference import NoReferenceError
from numerics.model.capture.eager import EagerRun
from numerics.model.decoding.prompts import CACHE_NAMES, generates
from numerics.model.decoding.steps import cache_in
from numerics.model.program.sample import Sample
from numerics.model.target import Target


def inner_decoding(target: Target, eager: EagerRun, seed: int) -> tuple[Target, int] | None:
    """The causal module on its first call, and the number of steps that it takes from there with a cache.

    The truth of the whole is the same code in float64, which would share a fault of the cache.
    """
    modules = target.model.named_modules() if isinstance(target.model, nn.Module) else ()
    path = next((name for name, one in modules if generates(one) and not one.config.is_encoder_decoder), None)
    if path is None:
        return None
    copier, calls = plain_copier(AS_IS, eager), list[Sample]()
    model, sample = copier.model(target.model), copier.sample(target.sample)

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(Sample(args, dict(kwargs)))

    model.get_submodule(path).register_forward_pre_hook(note, with_kwargs=True)
    with contextlib.suppress(NoReferenceError), running_plainly(eager, seed):
        model(*sample.args, **sample.kwargs)
    steps = next((at for at, call in enumerate(calls) if at and not _is_a_step(call)), len(calls))
    if steps < 2:
        return None
    first = Sample(calls[0].args, {k: v for k, v in calls[0].kwargs.items() if k not in CACHE_NAMES})
    return replace(target, model=target.model.get_submodule(path), sample=first), steps


def _is_a_step(call: Sample) -> bool:
    ids = call.args[0] if call.args else call.kwargs.get("input_ids")
    return cache_in(call.kwargs) is not None and ids is not None and ids.shape[-1] == 1
