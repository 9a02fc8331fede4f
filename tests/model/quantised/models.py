"""Small float models with one weakness each, and the quantisers that users put them through."""

import warnings

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 8)).eval()


def uneven_channels():
    """One channel of layer 2 is 300 times the rest. The tanh keeps that from the next layer."""
    model = mlp()
    model[2].weight.data[0] *= 300
    return model


def outlier():
    """One input of layer 2 is huge, and that layer ignores it."""
    model = mlp()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 500, 0
    return model


class Residual(nn.Module):
    def __init__(self, spread=1.0):
        super().__init__()
        self.a, self.norm, self.b = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1)
        self.out = nn.Conv2d(8, 8, 1, bias=False)
        self.norm.running_var.uniform_(0.5, 2)
        self.b.weight.data[0] *= spread
        self.out.weight.data[:, 0] /= spread
        self.eval()

    def forward(self, x):
        x = nn.functional.max_pool2d(self.norm(self.a(x)).relu(), 2)
        return self.out((x + self.b(x)).relu())


def rows(count=1):
    return [(torch.randn(2, 8, 32),) for _ in range(count)]


def pictures(count=1):
    return [(torch.randn(2, 3, 10, 10),) for _ in range(count)]


def exported(model, args, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, args, path, dynamo=False, input_names=["x"], opset_version=20)
    return path


def quantised_file(way, source, samples):
    """Each way has weights that cannot saturate, but for `dynamic`."""
    import onnx
    from onnxruntime import quantization as tools
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Reader(tools.CalibrationDataReader):
        feeds = ({"x": x.numpy()} for (x,) in samples)

        def get_next(self):
            return next(self.feeds, None)

    path, unsigned = source.with_name(f"{way}.onnx"), tools.QuantType.QUInt8
    if way == "4-bit":
        quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=16, accuracy_level=4)
        quantiser.process()
        onnx.save(quantiser.model.model, path)
    elif way in ("dynamic", "reduced", "per-channel"):
        tools.quantize_dynamic(source, path, per_channel=way == "per-channel", reduce_range=way != "dynamic")
    else:
        form = tools.QuantFormat.QOperator if way == "operators" else tools.QuantFormat.QDQ
        tools.quantize_static(source, path, Reader(), form, activation_type=unsigned, weight_type=unsigned)
    return path
