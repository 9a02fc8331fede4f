"""Small models to try the commands on. Each factory returns (model, args)."""

import torch
from torch import Tensor, nn


class RMSNorm(nn.Module):
    """Squares in the model's own dtype, where most libraries widen first."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = RMSNorm(width), RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Encoder(nn.Module):
    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = RMSNorm(width)
        self.head = nn.Linear(width, 10, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(x)))


def encoder() -> tuple[nn.Module, tuple[Tensor]]:
    """A sound transformer encoder."""
    return Encoder().eval(), (torch.randn(2, 16, 64),)


def outlier() -> tuple[nn.Module, tuple[Tensor]]:
    """The same, but its last block has one large channel, as trained transformers do."""
    model, args = encoder()
    with torch.no_grad():
        model.get_parameter("blocks.3.mlp.2.weight")[7] *= 2500
    return model, args


def large_mean() -> tuple[object, tuple[Tensor]]:
    """Three million values near 150, too many to add one by one in float32."""
    return torch.mean, (100 + 100 * torch.rand(3, 4, 256, 1024),)
