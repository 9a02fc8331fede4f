"""A model with ops that compilers lack, to try `numerics coverage` on."""

import torch
from torch import Tensor, nn


class Stage(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        peaks = self.linear(x).cummax(-1).values
        return self.norm(peaks)


class Head(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.lgamma(x.abs() + 1).exp2().mean(-1)


def stages() -> tuple[nn.Module, tuple[Tensor]]:
    return nn.Sequential(Stage(16), Stage(16), Stage(16), Head()).eval(), (torch.randn(4, 16),)
