"""NVIDIA's tensor cores, bit for bit.

The model is that of Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores" (arXiv 2512.07004).
"""

import torch
from torch import Tensor

from numerics._support.errors import NumericsError
from numerics._support.formats.floats import FORMATS, float_name
from numerics._support.formats.rounding import round_to, ulp
from numerics.policy.arithmetic import gpu_name

_CORES = {"v100": (4, 0), "a100": (8, 1), "l40s": (8, 1), "h100": (16, 2), "b200": (16, 2)}
"""16-bit products in a block, and extra bits kept when terms are aligned. A block of TF32 is half as long."""


def has_cores_for(gpu: str, name: str) -> bool:
    return name == "float16" or (gpu != "v100" and name in ("bfloat16", "tf32"))


def tensor_core_dot(
    a: Tensor, b: Tensor, c: Tensor, *, gpu: str = "h100", input: str = "fp16", output: str = "fp32"
) -> Tensor:
    """`(a * b).sum(-1) + c` as a tensor core gives it, as float32.

    `a` and `b` have the shape `(rows, K)`, and `c` has `(rows,)`. They are first rounded to nearest:
    `a` and `b` to `input` (fp16, bf16 or tf32), and `c` to `output` (fp32, or fp16 for fp16 input).
    Where K is longer than one block, each block's result is the next one's `c`.
    """
    gpu, result = gpu_name(gpu), float_name(output)
    factors = "tf32" if str(input).lower() == "tf32" else float_name(input)
    if not has_cores_for(gpu, factors) or result not in (
        "float32",
        "float16" if factors == "float16" else "",
    ):
        raise NumericsError(
            f"{gpu} has no tensor core from {input} to {output}. "
            "Inputs are fp16, or bf16 and tf32 after v100; the output is fp32, or fp16 for fp16."
        )
    if a.ndim != 2 or a.shape != b.shape or c.shape != a.shape[:1]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (a, b, c))
        raise NumericsError(f"a, b and c have the shapes {shapes}. Give (rows, K), (rows, K) and (rows,).")
    a, b = (round_to(tensor.detach().double(), factors) for tensor in (a, b))
    return accumulate_blocks(a, b, round_to(c.detach().double(), result), gpu, factors, result).float()


def accumulate_blocks(a: Tensor, b: Tensor, total: Tensor, gpu: str, factors: str, result: str) -> Tensor:
    """All in float64, which holds every product and every aligned sum exactly. `a` and `b` may broadcast."""
    length, extra = _CORES[gpu]
    length //= 2 if factors == "tf32" else 1
    scales = _scale(a, factors), _scale(b, factors)
    for start in range(0, a.shape[-1], length):
        part = slice(start, start + length)
        products = a[..., part] * b[..., part]
        # A product keeps the sum of its factors' exponents, even where it is 2 or more.
        largest = (scales[0][..., part] * scales[1][..., part]).amax(-1).maximum(_scale(total, result))
        unit = largest.clamp_(min=2.0**-300) * 2.0 ** (-23 - extra)
        exact = ((products / unit[..., None]).trunc_().sum(-1) + (total / unit).trunc()) * unit
        total = round_to(exact, result, "truncate" if result == "float32" else "nearest")
    return total


def _scale(values: Tensor, name: str) -> Tensor:
    """Two to the exponent, with a subnormal at the smallest normal one. A zero takes no part."""
    form = FORMATS[name]
    return torch.where(values.isfinite() & (values != 0), ulp(values, form) / (2 * form.roundoff), 0)
