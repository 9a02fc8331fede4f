"""Ops with no formula of their own: a sound kernel acts like the exact op on slightly changed inputs."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import is_inexact, map_tensors, tensors_in
from numerics.reference.spreads.spread import Spread, WideCall, rms, rounded, size_of, summed

_STEP = 2.0**-30
_TRIALS = 3
_ROWS_BEFORE_MATMUL = 25


def _conditioning(call: WideCall, by_norm: bool = False) -> list[Tensor]:
    """How far each result moves, per unit of random relative change in the inputs.

    With `by_norm`, small elements change as much as typical ones, as in a backward stable factorisation.
    """
    generator = torch.Generator().manual_seed(0)

    def shaken(tensor: Tensor) -> Tensor:
        if not is_inexact(tensor):
            return tensor
        # Towards zero only, so that a probability of 1 stays in its domain.
        share = 2 * _STEP * torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
        return tensor - share * (tensor + tensor.sgn() * rms(tensor) if by_norm else tensor)

    moves = [size_of(result) * 0 if is_inexact(result) else torch.zeros(()) for result in call.results]
    unmoved = call.again()  # With this kernel's own signs, where a factorisation leaves them open.
    for _ in range(_TRIALS):
        changes = {key: map_tensors(shaken, value) for key, value in call.given.items() if tensors_in(value)}
        for index, moved in enumerate(call.again(**changes)):
            if is_inexact(moved) and moved.shape == moves[index].shape:
                moves[index] = torch.maximum(moves[index], size_of(moved - unmoved[index]) / _STEP)
    return moves


def composite(call: WideCall) -> list[Spread]:
    """Losses, distances and recurrent cells: a few pointwise steps around a sum."""
    largest = max((tensor.numel() for tensor in tensors_in(call.args)), default=1)
    width = max((tensor.shape[-1] for tensor in tensors_in(call.args) if tensor.ndim), default=1)
    spreads = []
    for result, move in zip(call.results, _conditioning(call), strict=True):
        if not is_inexact(result):
            spreads.append(Spread())
            continue
        size = size_of(result)
        # A small loss is the logarithm of a sum near 1, and keeps that sum's absolute error.
        scale = size + move + rms(move) + (call.name == "cross_entropy_loss")
        terms = max(largest / max(result.numel(), 1), width)
        # A distance that is held in the output's dtype on the way has cancelled, which is a fault.
        inner = size if "dist" in call.name else scale
        spreads.append(replace(summed(terms, scale, size) + rounded(scale), inner=inner))
    return spreads


def normwise(call: WideCall) -> list[Spread]:
    """Transforms and factorisations spread their error evenly over a result."""
    order = max((max(tensor.shape, default=1) for tensor in tensors_in(call.args)), default=1)
    steps = math.log2(order + 2) if "fft" in call.name else order + 1
    spreads = []
    for result, move in zip(call.results, _conditioning(call, "fft" not in call.name), strict=True):
        scale = size_of(result) + rms(result) + move + rms(move) if is_inexact(result) else 0.0
        spreads.append(rounded(scale * math.sqrt(steps)))
    return spreads


def distances(call: WideCall) -> list[Spread]:
    """cdist may expand |x - y|^2 as x.x - 2 x.y + y.y. In the accumulator's format, that is sound."""
    given, (spread,) = call.given, composite(call)
    first, second, mode = given["x1"], given["x2"], given.get("compute_mode", 1)
    large = max(first.shape[-2], second.shape[-2]) > _ROWS_BEFORE_MATMUL
    if given.get("p", 2) != 2 or not (mode == 1 or (not mode and large)):
        return [spread]
    lengths = [size_of(torch.linalg.vector_norm(value, dim=-1, keepdim=True)) for value in (first, second)]
    magnitude = (lengths[0] + lengths[1].mT).square()
    of_square = summed(first.shape[-1] + 2, magnitude, magnitude / 2)
    # Near zero, the root turns an error e into sqrt(e) and not into e / 2d.
    floor = (of_square.worst * min(roundoff(call.dtype), roundoff(torch.float32))) ** 0.5
    return [spread + of_square * size_of(1 / (2 * size_of(call.results[0]) + floor))]
