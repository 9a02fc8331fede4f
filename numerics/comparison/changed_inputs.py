"""Inputs like those of a sample, with other values, for a call that shows whether a compile baked them in."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from numerics._support.tensors import identical, is_inexact
from numerics.model.capture.copier import Copier
from numerics.model.program.sample import Sample


def changed_samples(sample: Sample, seed: int) -> Iterator[Sample]:
    """Ever more careful changes, of which the caller takes the first that the model accepts."""
    generator = torch.Generator().manual_seed(seed)

    def jittered(tensor: Tensor) -> Tensor:
        # Signs, zeros, ties and symmetries stay, and nothing grows. The draws are the same on every machine.
        sizes, places = tensor.abs().double().unique(return_inverse=True)
        return tensor * (1 - torch.rand(sizes.shape, generator=generator, dtype=torch.float32) / 2)[places]

    def reordered(tensor: Tensor) -> Tensor:
        return tensor.flatten().roll(1).reshape(tensor.shape)

    def if_ids(tensor: Tensor) -> Tensor:
        # Masks have two values, and offsets and positions are sorted. Their order is their meaning.
        is_ids = len(tensor.unique()) > 2 and not torch.equal(tensor, tensor.sort().values)
        return reordered(tensor) if is_ids else tensor

    def kept(tensor: Tensor) -> Tensor:
        return tensor

    for of_floats, of_integers in ((jittered, if_ids), (lambda value: value * 0.75, kept), (kept, reordered)):
        changed = Copier(device=None).sample(sample)
        for tensor in (value for value in changed.tensors if value.layout == torch.strided and value.numel()):
            with contextlib.suppress(RuntimeError):  # Some dtypes have no arithmetic.
                tensor.copy_((of_floats if is_inexact(tensor) else of_integers)(tensor.cpu()))
        if not all(map(identical, *([value.to_dense() for value in s.tensors] for s in (changed, sample)))):
            yield changed
