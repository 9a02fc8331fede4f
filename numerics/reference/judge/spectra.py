"""The distance between two waveforms as it is heard: by the levels in their spectra, whatever the phases."""

import math

import torch
from torch import Tensor

SHORTEST = 16
"""How many samples a waveform has at the least."""
_WINDOW = 1024
"""Some 45 ms at the rates that voices use."""
_RANGE = 60
"""Levels count down to this many decibels below the truth's loudest. The rest is silence."""


def waveforms(tensor: Tensor) -> Tensor:
    """A row for each. Time is the longest dimension."""
    time = max(reversed(range(tensor.ndim)), key=tensor.shape.__getitem__)
    return tensor.double().movedim(time, -1).reshape(-1, tensor.shape[time])


def log_spectral_distances(actual: Tensor, expected: Tensor) -> Tensor:
    """For each frame in which either sounds, the root mean square of the gaps in its levels, in decibels.

    Only frequencies at which either sounds count, so that neither pauses nor empty bands dilute an error.
    """
    ours, truth = (_powers(waveforms(side)) for side in (actual, expected))
    if not bool(ours.isfinite().all()):
        return torch.tensor([math.nan])
    floor = (truth.amax((1, 2), keepdim=True) * 10 ** (-_RANGE / 10)).clamp(min=1e-30)
    sounds = (ours.maximum(truth) > floor).sum(1)
    gaps = 10 * (ours.maximum(floor) / truth.maximum(floor)).log10()
    distances = (gaps.square().sum(1) / sounds).sqrt()[sounds > 0]
    return distances if len(distances) else torch.zeros(1)


def _powers(rows: Tensor) -> Tensor:
    """By row, frequency and frame."""
    size = min(_WINDOW, rows.shape[1])
    window = torch.hann_window(size, dtype=torch.float64)
    return (
        torch.stft(rows, size, size // 4, window=window, pad_mode="constant", return_complex=True).abs() ** 2
    )
