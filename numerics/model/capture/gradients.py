"""The backward of one call, as further results of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import is_inexact
from numerics._support.torch_internals import (
    tree_flatten,
    tree_unflatten,
    without_dispatch_modes,
    write_count,
)
from numerics._support.torch_internals.autograd import leaves_of
from numerics.model.capture.parameters import parameters_of
from numerics.model.program.outputs import ValueKind, is_returned, output_name
from numerics.model.program.sample import Sample

LABEL = "numerics_label"
"""The attribute that names a cotangent for a tracer."""
Leaves = list[tuple[str, Any]]


@dataclass(frozen=True)
class Gradients:
    """Which gradients a call gives, and for which cotangents."""

    seed: int
    parameters: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """The model's floating results. Each has the cotangent of its place here."""
    fixed_inputs: frozenset[str] = frozenset()
    """Floating inputs for which PyTorch has no derivative, such as a loss's class weights."""
    scale: float = 1.0
    """The loss scale."""


def thaw(copy: Any, wanted: Gradients) -> None:
    """Have a copy's parameters require grad as the model's do, before anything is built from it."""
    for tensor in _by_name(wanted.parameters, parameters_of(copy)).values():
        tensor.requires_grad_()


def differentiated(
    wanted: Gradients,
    forward: Callable[[Sample], Leaves],
    sample: Sample,
    names: Sequence[str],
    owners: Sequence[Any],
) -> Leaves:
    """What `forward` gives, and the gradients of that. `owners` may hold the parameters."""
    held = [_by_name(wanted.parameters, parameters_of(owner)) for owner in owners]
    options = {name: [row[name] for row in held if name in row] for name in wanted.parameters}
    options = {name: [e for e in found if e.shape == found[0].shape] for name, found in options.items()}
    frozen = [row for row in held if not any(tensor.requires_grad for tensor in row.values())]
    with torch.enable_grad(), _requiring_grad(tensor for row in frozen for tensor in row.values()):
        inputs = {
            name: tensor.detach().requires_grad_()
            for name, tensor in zip(names, sample.tensors, strict=True)
            if is_inexact(tensor) and name not in wanted.fixed_inputs
        }
        # Autograd lets no op write to a leaf.
        given = zip(names, sample.tensors, strict=True)
        fed = [_fed(inputs[name]) if name in inputs else tensor for name, tensor in given]
        writes = list(map(write_count, fed))
        leaves = forward(_with_tensors(sample, fed))
        gradients = _backward(wanted, leaves, inputs, options)
    for own, copy, count in zip(sample.tensors, fed, writes, strict=True):
        if own is not copy and write_count(copy) != count:
            own.copy_(copy.detach())
    return [*leaves, *gradients]


def _has_gaps(tensor: Tensor) -> bool:
    """Whether it skips elements of its storage, as a slice does."""
    steps = zip(tensor.shape, tensor.stride(), strict=True) if tensor.layout == torch.strided else ()
    return sum((size - 1) * step for size, step in steps) >= tensor.numel() > 0 and 0 not in tensor.stride()


def _fed(leaf: Tensor) -> Tensor:
    """A copy with the same strides. `clone` would close a slice's gaps."""
    return leaf.new_empty_strided(leaf.shape, leaf.stride()).copy_(leaf) if _has_gaps(leaf) else leaf.clone()


def _with_tensors(sample: Sample, tensors: Sequence[Tensor]) -> Sample:
    leaves, layout = tree_flatten((sample.args, dict(sample.kwargs)))
    feed = iter(tensors)
    return Sample(*tree_unflatten([next(feed) if isinstance(e, Tensor) else e for e in leaves], layout))


def _by_name(names: Sequence[str], held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensor that stands for each parameter, in the model, a copy of it or a wrapper around one."""
    splits = (key.split(".") for key in held)
    prefixes = {"".join(f"{p}." for p in parts[:n]) for parts in splits for n in range(len(parts))}
    # One prefix for all, since `0.weight` also ends `2.0.weight`.
    counts = {prefix: sum(prefix + name in held for name in names) for prefix in sorted(prefixes)}
    prefix = max(counts, key=counts.__getitem__, default="")
    return {name: held[prefix + name] for name in names if prefix + name in held}


@contextlib.contextmanager
def _requiring_grad(tensors: Iterable[Tensor]) -> Iterator[None]:
    frozen = [value for value in tensors if not value.requires_grad and not value.is_inference()]
    try:
        for tensor in frozen:
            tensor.requires_grad_()
        yield
    finally:
        for tensor in frozen:
            tensor.requires_grad_(False)


def _backward(
    wanted: Gradients, leaves: Leaves, inputs: Mapping[str, Tensor], options: Mapping[str, list[Tensor]]
) -> Leaves:
    """A parameter that the backward misses has a gradient of zero, unless it may be in use unseen."""
    floating = {name: value for name, value in leaves if is_returned(name) and is_inexact(value)}
    by_name = set(floating) <= set(wanted.outputs)
    outputs = {
        wanted.outputs.index(name) if by_name else place: value
        for place, (name, value) in enumerate(floating.items())
        if value.requires_grad
    }
    if not outputs:
        return []
    reached = leaves_of(outputs.values())
    has_gaps = any(map(_has_gaps, inputs.values()))
    cotangents = [cotangent(wanted, place, output, has_gaps) for place, output in outputs.items()]
    known = [*inputs.values(), *(tensor for found in options.values() for tensor in found)]
    given = _gradients_of([*known, *reached], [*outputs.values()], cotangents)
    used = {name: tensor for name, found in options.items() for tensor in found[::-1] if id(tensor) in given}
    strangers = set(map(id, reached)) - set(map(id, known))
    if used and not strangers:
        used = {name: used.get(name, found[0]) for name, found in options.items() if found}
    sources = {output_name(ValueKind.INPUT, name): tensor for name, tensor in inputs.items()}
    sources |= {output_name(ValueKind.PARAMETER, name): tensor for name, tensor in used.items()}
    return [
        (
            output_name(ValueKind.GRADIENT, name),
            given[id(source)].to_dense().clone() if id(source) in given else torch.zeros_like(source),
        )
        for name, source in sources.items()
    ]


def _gradients_of(leaves: list[Tensor], outputs: list[Tensor], cotangents: list[Tensor]) -> dict[int, Tensor]:
    """By each leaf's id. `autograd.grad` would refuse a reentrant checkpoint, and skip hooks on `.grad`."""
    before = [tensor.grad for tensor in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward(outputs, cotangents)
        return {id(tensor): tensor.grad for tensor in leaves if tensor.grad is not None}
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient


def cotangent(wanted: Gradients, place: int, output: Tensor, has_gaps: bool = False) -> Tensor:
    """1 for a loss. Else normal noise on a grid that every dtype holds, so that all get the same."""
    with without_dispatch_modes():
        generator = torch.Generator().manual_seed((wanted.seed + 0x85EBCA6B * (place + 1)) % 2**63)
        noise = torch.randn(2, *output.shape, generator=generator, dtype=torch.float32)
        noise = ((noise * 16).floor() + 0.5).clamp(-127, 127) / 16
        values = torch.complex(noise[0], noise[1]) if output.is_complex() else noise[0]
        values = torch.ones_like(values) if output.numel() == 1 else values
        result = (values * wanted.scale).to(output.device, output.dtype)
        result = torch.stack([result, -result], -1)[..., 0] if has_gaps else result
    setattr(result, LABEL, cotangent_label(place))
    return result


def cotangent_label(place: int) -> str:
    return f"cotangent {place}"
