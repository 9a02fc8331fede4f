"""The model behind v1/, a recording in format version 1 that must keep opening. Change neither.

It was made with torch's scalar kernels, whose random numbers differ from those of the vector kernels:

    ATEN_CPU_CAPABILITY=default numerics compare tests/recording/stored/model.py:small \\
        --record tests/recording/stored/v1
"""

import torch
from torch import nn


def small():
    return nn.Sequential(nn.Linear(16, 12), nn.GELU(), nn.LayerNorm(12)).eval(), (torch.randn(4, 16),)
