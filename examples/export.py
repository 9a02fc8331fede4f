"""Writes a small model with one large channel to outlier.onnx."""

import torch
from models import RMSNorm
from torch import Tensor, nn


def outlier() -> tuple[nn.Module, tuple[Tensor]]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), RMSNorm(64), nn.Linear(64, 10, bias=False))
    with torch.no_grad():
        model.get_parameter("0.weight")[7] *= 1000
    return model.eval(), (torch.randn(2, 16, 64),)


if __name__ == "__main__":
    model, args = outlier()
    sizes = [{0: "batch", 1: "tokens"}]
    torch.onnx.export(model, args, "outlier.onnx", dynamic_shapes=sizes, external_data=False, verbose=False)
