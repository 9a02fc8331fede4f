"""A gated network, and a port of it with two faults."""

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(16, eps=1e-6)
        self.gate, self.up, self.down = (nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class FusedLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.gain, self.w_out = layer.norm.weight, layer.down.weight
        self.w_in = nn.Parameter(torch.cat([layer.gate.weight, layer.up.weight]).T)

    def forward(self, x):
        h = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3) * self.gain
        gate, up = (h @ self.w_in).chunk(2, -1)
        return x + (F.silu(gate) * up) @ self.w_out


def original():
    return nn.Sequential(Layer(), Layer()).eval(), (torch.randn(4, 16),)


def ported(model, args):
    return nn.Sequential(*map(FusedLayer, model))
