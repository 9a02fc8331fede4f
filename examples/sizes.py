"""Factories with keywords, for `numerics shapes`."""

import torch
from torch import Tensor, nn


def image(height: int = 32, width: int = 32, batch: int = 1) -> tuple[nn.Module, tuple[Tensor]]:
    """A block of a diffusion model, which takes images of any size."""
    block = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 3, 1))
    return block.eval(), (torch.randn(batch, 3, height, width),)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return self.out(
            nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        )


def tokens(length: int = 16, batch: int = 2) -> tuple[nn.Module, tuple[Tensor]]:
    """Self-attention, which takes sequences of any length."""
    return Attention().eval(), (torch.randn(batch, length, 64),)
