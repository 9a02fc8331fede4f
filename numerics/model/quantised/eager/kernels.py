"""The integer kernels of `torch.ao`, each as the float op that it stands for."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PRODUCT = re.compile(r"quantized\.(linear|conv(?:_transpose)?[123]d)(_relu)?(_dynamic)?(_fp16)?")
_PLAIN = re.compile(r"quantized\.(add|mul|matmul|cat)(_relu)?")


@dataclass(frozen=True, eq=False)
class KernelCall:
    """One call of an integer kernel."""

    name: str
    inputs: Sequence[Tensor]
    compute: Callable[..., Tensor]
    """From the inputs, and the weight and the bias if it has those. It leaves out `relu`."""
    relu: bool
    grid: tuple[float, int] | None = None
    """The result's scale and zero point. A dynamic kernel gives floats."""
    weight: Tensor | None = None
    bias: Tensor | None = None
    seven_bits: bool | None = None
    """Whether it quantises its input to half the range. None unless it quantises it."""

    def in_floats(self, inputs: Sequence[Tensor], weight: Tensor | None) -> Tensor:
        dtype = inputs[0].dtype
        held = [None if tensor is None else tensor.to(dtype) for tensor in (weight, self.bias)]
        result = self.compute(*inputs, *([] if weight is None else held))
        return result.relu() if self.relu else result

    def rounded_inputs(self) -> list[Tensor]:
        """As the kernel has them: quantised, unless only its weight is narrow."""
        if self.seven_bits is None:
            return list(self.inputs)
        return [torch.quantize_per_tensor_dynamic(self.inputs[0].float(), torch.quint8, self.seven_bits)]


def kernel_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> KernelCall | None:
    given = [*args, *kwargs.values()]
    if match := _PRODUCT.fullmatch(name):
        kind, relu, dynamic, half = match.groups()
        x, packed, *rest = given
        weight, bias = getattr(torch.ops.quantized, f"{kind}_unpack{half or ''}")(packed)
        compute = functional.linear if kind == "linear" else _convolution(packed, int(kind[-2]), kind)
        # QNNPACK does not saturate, and ignores the flag.
        seven_bits = bool(rest and rest[0]) and torch.backends.quantized.engine != "qnnpack"
        grid = None if dynamic else (float(rest[0]), int(rest[1]))
        own = seven_bits if dynamic and not half else None
        return KernelCall(kind, [x], compute, bool(relu), grid, weight, bias, own)
    if (match := _PLAIN.fullmatch(name)) and len(given) == 4:
        kind, relu = match.groups()
        if kind == "cat":
            named = dict(zip(("dim", "scale", "zero_point"), args[1:], strict=False)) | dict(kwargs)
            grid = float(named["scale"]), int(named["zero_point"])
            return KernelCall(kind, args[0], lambda *parts: torch.cat(parts, named["dim"]), bool(relu), grid)
        return KernelCall(kind, given[:2], getattr(torch, kind), bool(relu), (float(given[2]), int(given[3])))
    return None


def _convolution(packed: Any, rank: int, kind: str) -> Callable[..., Tensor]:
    """A kernel of one dimension is packed as one of two."""
    names = ("stride", "padding", "dilation", *(["output_padding"] if "transpose" in kind else []))
    options = {name: getattr(packed, name)()[-rank:] for name in names}
    return lambda *given: getattr(functional, kind)(*given, groups=packed.groups(), **options)


def floats_of(tensor: Tensor) -> Tensor:
    """The values that a quantised tensor of `torch.ao` or torchao stands for."""
    return tensor.dequantize() if tensor.is_quantized or is_packed(tensor) else tensor


def is_packed(tensor: Tensor) -> bool:
    """Whether it is a subclass that holds quantised data, as torchao's weights are."""
    return type(tensor).dequantize is not Tensor.dequantize


def reach_of(tensor: Tensor) -> float:
    if not tensor.is_quantized or tensor.qscheme() != torch.per_tensor_affine:
        return 0.0
    limits, zero = torch.iinfo(tensor.dtype), tensor.q_zero_point()
    return float(tensor.q_scale() * max(limits.max - zero, zero - limits.min))
