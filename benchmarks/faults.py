"""Small faults of the kinds that compilers and converters have, each as a backend.

A fault stays in this list at its present size, whether or not the suites catch it.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from numerics._support.tensors import tensors_in
from numerics._support.torch_internals import named_arguments, with_arguments

HALVES, SINGLE = (torch.float16, torch.bfloat16), (torch.float32,)


class Op:
    """One call of an op, whose arguments are its attributes."""

    def __init__(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = target, args, kwargs
        self.named = named_arguments(target, args, kwargs)
        self.x: Tensor = next(iter(self.named.values()))

    def __getattr__(self, name: str) -> Any:
        return self.named.get(name)

    def run(self, /, **changes: Any) -> Any:
        """The true op, with those of `changes` that it takes."""
        target, args, kwargs = self._call
        known = {name: value for name, value in changes.items() if name in self.named}
        args, kwargs = with_arguments(target, args, kwargs, **known)
        return target(*args, **kwargs)

    def on(self, change: Callable[[Tensor], Tensor]) -> Any:
        """The true op, with each floating tensor changed."""
        floating = {k: v for k, v in self.named.items() if isinstance(v, Tensor) and v.is_floating_point()}
        return self.run(**{name: change(value) for name, value in floating.items()})


@dataclass(frozen=True)
class Fault:
    name: str
    ops: str
    """The names of the ops that have it, or of single overloads."""
    compute: Callable[[Op], Any]
    """Gives None for a call that the fault does not touch."""
    dtypes: tuple[torch.dtype, ...] = (*HALVES, *SINGLE)
    """The dtypes of the op's result that have it."""

    def touches(self, op: str) -> bool:
        return any(f"{op}.".startswith(f"aten.{name}.") for name in self.ops.split())

    def backend(self) -> Callable[..., Any]:
        def faulty(module: fx.GraphModule, _: list[Tensor]) -> Callable[..., Any]:
            return _Faulty(module, self).run

        return faulty


class _Faulty(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, fault: Fault) -> None:
        super().__init__(module)
        self.fault = fault

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        right = target(*args, **kwargs)
        if not self.fault.touches(str(target)) or tensors_in(right)[0].dtype not in self.fault.dtypes:
            return right
        wrong = self.fault.compute(Op(target, args, kwargs))
        if wrong is None or not isinstance(right, Tensor):
            return right if wrong is None else wrong
        # Only values may be wrong. Any check would see another shape or dtype.
        return torch.empty_like(right).copy_(wrong.reshape(right.shape))


def _with(**changes: Any) -> Callable[[Op], Any]:
    return lambda op: op.run(**changes)


def _formula(function: Callable[[Tensor], Tensor]) -> Callable[[Op], Tensor]:
    """Computed in float32, so that the formula is the only fault."""
    return lambda op: function(op.x.float())


def _narrow_total(parts: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    return reduce(lambda total, part: (total.float() + part).to(dtype), parts, torch.zeros((), dtype=dtype))


def _rows(op: Op) -> Tensor:
    """The input of a reduction, with what is reduced in the last dimension."""
    x = torch.atleast_1d(op.x)
    dims = sorted(each % x.dim() for each in op.dim or range(x.dim()))
    return x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))


def _lane_sum(rows: Tensor, lanes: int = 32) -> Tensor:
    """Each lane of a warp adds its share in the input's dtype. The lanes are then added in float32."""
    padded = F.pad(rows, (0, -rows.shape[-1] % lanes)).unflatten(-1, (-1, lanes))
    return _narrow_total(padded.unbind(-2), rows.dtype).float().sum(-1)


def _if_filled(compute: Callable[[Tensor], Tensor]) -> Callable[[Op], Tensor | None]:
    return lambda op: compute(_rows(op)) if op.x.numel() and op.x.is_floating_point() else None


def _sequential_sum(rows: Tensor) -> Tensor:
    return torch.from_numpy(rows.float().numpy().cumsum(-1, dtype="float32")[..., -1].copy())


def _narrow_product(op: Op) -> Tensor:
    """As a tensor core with a 16-bit accumulator: rounded after every 16 terms."""
    left, right = list(op.named.values())[:2]
    blocks = zip(left.float().split(16, -1), right.float().split(16, -2), strict=True)
    return _narrow_total((a @ b for a, b in blocks), left.dtype)


def _narrow_linear(op: Op) -> Tensor:
    blocks = zip(op.x.float().split(16, -1), op.weight.float().split(16, -1), strict=True)
    total = _narrow_total((F.linear(a, b) for a, b in blocks), op.x.dtype)
    return total if op.bias is None else total + op.bias


def _narrow_convolution(op: Op) -> Tensor | None:
    """Rounded after each input channel."""
    if op.groups != 1:
        return None
    channels = zip(op.x.float().split(1, -3), op.weight.float().split(1, 1), strict=True)
    total = _narrow_total((op.run(input=x, weight=w, bias=None) for x, w in channels), op.x.dtype)
    return total if op.bias is None else total + op.bias[:, None, None]


def _narrow_scan(op: Op) -> Tensor | None:
    if not op.x.dim():
        return None
    parts = op.x.unbind(op.dim)
    totals = [parts[0]]
    for part in parts[1:]:
        totals.append(totals[-1] + part)
    return torch.stack(totals, op.dim)


def _narrow_softmax(op: Op) -> Tensor | None:
    if not op.x.dim():
        return None
    x = op.x.float().movedim(op.dim, -1)
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return (powers / _lane_sum(powers.to(op.x.dtype))[..., None]).movedim(-1, op.dim)


def _narrow_pool(op: Op) -> Tensor | None:
    if list(op.output_size) != [1, 1]:
        return None
    rows = op.x.flatten(-2)
    return _lane_sum(rows) / rows.shape[-1]


def _one_pass(rows: Tensor) -> Tensor:
    return (rows.square().mean(-1, keepdim=True) - rows.mean(-1, keepdim=True).square()).clamp(min=0)


def _two_pass(rows: Tensor) -> Tensor:
    return rows.var(-1, correction=0, keepdim=True)


def _one_pass_variance(op: Op) -> Tensor:
    rows = _rows(op).float()
    return _one_pass(rows) * (
        rows.shape[-1] / (rows.shape[-1] - (1 if op.correction is None else op.correction))
    )


def _norm(deviation: Callable[[Tensor, Op], Tensor]) -> Callable[[Op], Tensor]:
    """A layer or group norm that divides by `deviation`."""

    def compute(op: Op) -> Tensor:
        x = op.x.float()
        rows = x.reshape(len(x), op.num_groups, -1) if op.num_groups else x.flatten(-len(op.normalized_shape))
        y = ((rows - rows.mean(-1, keepdim=True)) / deviation(rows, op)).reshape(x.shape)
        spread = (..., *[None] * (x.dim() - 2)) if op.num_groups else ...
        y = y if op.weight is None else y * op.weight[spread]
        return y if op.bias is None else y + op.bias[spread]

    return compute


def _narrow_deviation(rows: Tensor, op: Op) -> Tensor:
    squares = (rows - rows.mean(-1, keepdim=True)).square().to(op.x.dtype)
    return (_lane_sum(squares)[..., None] / rows.shape[-1] + op.eps).sqrt()


def _bits(x: Tensor, kept: int, nearest: bool = True) -> Tensor:
    """Float32 with `kept` bits of fraction."""
    step = 1 << (23 - kept)
    cut = ((x.float().view(torch.int32) + step // 2 * nearest) & -step).view(torch.float32)
    return torch.where(x.isfinite(), cut, x.float())


def _tf32(op: Op) -> Tensor:
    factors = {k: _bits(v, 10) for k, v in op.named.items() if isinstance(v, Tensor) and v.dim() > 1}
    return op.run(**factors)


def _truncated(op: Op) -> Tensor:
    dtype = op.run().dtype
    return _bits(op.on(Tensor.float), 10 if dtype == torch.float16 else 7, nearest=False)


def _truncated_cast(op: Op) -> Tensor | None:
    dtype = op.run().dtype
    return _bits(op.x, 10 if dtype == torch.float16 else 7, False) if op.x.dtype == torch.float32 else None


def _flushed_cast(op: Op) -> Tensor:
    return torch.where(op.x.float().abs() < 2.0**-14, 0, op.run())


def _short_erf(x: Tensor) -> Tensor:
    """Abramowitz and Stegun 7.1.25, which is good to 2.5e-5."""
    t = 1 / (1 + 0.47047 * x.abs())
    return x.sign() * (1 - t * (0.3480242 + t * (-0.0958798 + t * 0.7478556)) * torch.exp(-x * x))


def _short_exp(x: Tensor) -> Tensor:
    """Exact range reduction, then a series that stops at the fifth power. It is good to 3e-6."""
    power = (x.double() / math.log(2)).round()
    rest = x.double() - power * math.log(2)
    series = sum(rest**n / math.factorial(n) for n in range(6))
    return torch.where(x.isfinite(), series * power.exp2(), x.exp())


def _plain_softmax(op: Op) -> Tensor:
    powers = op.x.float().exp()
    return powers / powers.sum(op.dim, keepdim=True)


def _finite_mask(op: Op) -> Tensor | None:
    if op.attn_mask is None or op.attn_mask.dtype != torch.bool:
        return None
    return op.run(attn_mask=torch.where(op.attn_mask, 0, -1e4).to(op.x.dtype))


def _causal_from_the_end(op: Op) -> Tensor | None:
    queries, keys = op.x.shape[-2], op.key.shape[-2]
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return op.run(is_causal=False, attn_mask=seen) if op.is_causal else None


def _last_of_ties(op: Op) -> Tensor | None:
    return None if op.dim is None else op.x.shape[op.dim] - 1 - op.run(self=op.x.flip(op.dim))


def _stepped_range(op: Op) -> Tensor:
    steps = torch.full_like(op.run(), op.step)
    steps[:1] = op.start
    return torch.from_numpy(steps.numpy().cumsum(dtype="float32"))


def _nearest_by_centres(op: Op) -> Tensor:
    return torch.ops.aten._upsample_nearest_exact2d.vec(op.x, op.output_size, op.scale_factors)


def _size_for_factor(op: Op) -> Tensor:
    return op.run(output_size=list(op.run().shape[2:]), scale_factors=None)


def _through_float32(op: Op) -> Tensor | None:
    return op.run(self=op.x.float()) if op.x.dtype == torch.int64 else None


_ATTENTION, _WHOLE = "scaled_dot_product_attention", (torch.int32, torch.int64)

FAULTS: dict[str, list[Fault]] = {
    "Narrow arithmetic": [
        Fault("sum: 32 lanes of 16 bits", "sum", _if_filled(_lane_sum), HALVES),
        Fault("mean: 32 lanes of 16 bits", "mean", _if_filled(lambda x: _lane_sum(x) / x.shape[-1]), HALVES),
        Fault("sum: one by one in float32", "sum", _if_filled(_sequential_sum), SINGLE),
        Fault("mm, bmm: 16-bit accumulator", "mm bmm", _narrow_product, HALVES),
        Fault("linear: 16-bit accumulator", "linear", _narrow_linear, HALVES),
        Fault("conv2d: 16-bit accumulator", "conv2d", _narrow_convolution, HALVES),
        Fault("cumsum: 16-bit accumulator", "cumsum", _narrow_scan, HALVES),
        Fault("softmax: 16-bit denominator", "softmax", _narrow_softmax, HALVES),
        Fault("layer_norm: 16-bit variance", "layer_norm", _norm(_narrow_deviation), HALVES),
        Fault("global pooling: 32 lanes of 16 bits", "adaptive_avg_pool2d", _narrow_pool, HALVES),
        Fault("mm, linear: TF32", "mm bmm linear", _tf32, SINGLE),
        Fault("conv2d: TF32", "conv2d", _tf32, SINGLE),
        Fault("attention: float32 run in float16", _ATTENTION, lambda op: op.on(Tensor.half), SINGLE),
        Fault("integer division through float32", "div.Tensor_mode", _through_float32, _WHOLE),
    ],
    "Dropped argument": [
        Fault("add: alpha", "add", _with(alpha=1)),
        Fault("addmm: beta", "addmm baddbmm", _with(beta=1)),
        Fault("gelu: approximate", "gelu", _with(approximate="none")),
        Fault("elu: input_scale", "elu", _with(input_scale=1)),
        Fault("leaky_relu: negative_slope", "leaky_relu", _with(negative_slope=0.01)),
        Fault("softplus: threshold", "softplus", _with(threshold=20)),
        Fault("var: correction", "var var_mean", _with(correction=1)),
        Fault("sum: dtype", "sum", _with(dtype=None)),
        Fault("avg_pool2d: count_include_pad", "avg_pool2d", _with(count_include_pad=True)),
        Fault("avg_pool2d: divisor_override", "avg_pool2d", _with(divisor_override=None)),
        Fault("bilinear: align_corners", "upsample_bilinear2d", _with(align_corners=False)),
        Fault("bilinear: scale_factors", "upsample_bilinear2d", _size_for_factor),
        Fault("attention: scale", _ATTENTION, _with(scale=None)),
        Fault("scatter_reduce: include_self", "scatter_reduce", _with(include_self=True)),
        Fault("index_put: accumulate", "index_put", _with(accumulate=False)),
        Fault("constant_pad_nd: value", "constant_pad_nd", _with(value=0)),
    ],
    "Wrong epsilon": [
        Fault(
            "layer_norm: 1e-6 for 1e-5", "layer_norm", lambda op: op.run(eps=1e-6) if op.eps == 1e-5 else None
        ),
        Fault("group_norm: always 1e-5", "group_norm", _with(eps=1e-5)),
        Fault("batch_norm: always 1e-5", "batch_norm", _with(eps=1e-5)),
        Fault("rms_norm: always 1e-6", "rms_norm", _with(eps=1e-6)),
        Fault(
            "layer_norm: outside the root", "layer_norm", _norm(lambda x, op: _two_pass(x).sqrt() + op.eps)
        ),
    ],
    "Approximate function": [
        Fault("gelu: tanh for erf", "gelu", _with(approximate="tanh")),
        Fault("erf: three terms", "erf", _formula(_short_erf)),
        Fault("exp: short series", "exp", _formula(_short_exp)),
        Fault("rsqrt: 14-bit estimate", "rsqrt", _formula(lambda x: _bits(x.rsqrt(), 14))),
        Fault("reciprocal: 14-bit estimate", "reciprocal", _formula(lambda x: _bits(1 / x, 14))),
        Fault("sigmoid: 16-bit table", "sigmoid", _formula(lambda x: (x.sigmoid() * 65535).round() / 65535)),
        Fault("sin: reduced by a float32 pi", "sin", _formula(lambda x: x.fmod(2 * math.pi).sin())),
    ],
    "Unstable formula": [
        Fault("expm1: exp(x) - 1", "expm1", _formula(lambda x: x.exp() - 1)),
        Fault("log1p: log(1 + x)", "log1p", _formula(lambda x: (1 + x).log())),
        Fault("tanh: 2 sigmoid(2x) - 1", "tanh", _formula(lambda x: 2 * (2 * x).sigmoid() - 1)),
        Fault("var: one pass", "var.correction", _one_pass_variance),
        Fault("layer_norm: one pass", "layer_norm", _norm(lambda x, op: (_one_pass(x) + op.eps).sqrt())),
        Fault("group_norm: one pass", "group_norm", _norm(lambda x, op: (_one_pass(x) + op.eps).sqrt())),
        Fault("softmax: largest not taken off", "softmax", _plain_softmax),
        Fault("log_softmax: log of softmax", "log_softmax", lambda op: op.x.float().softmax(op.dim).log()),
        Fault("arange: adds up its steps", "arange.start_step", _stepped_range, SINGLE),
    ],
    "Wrong rounding": [
        Fault("cast to 16 bits: truncates", "to _to_copy", _truncated_cast, HALVES),
        Fault("cast to float16: flushes subnormals", "to _to_copy", _flushed_cast, (torch.float16,)),
        Fault("cast to integers: rounds", "to _to_copy", lambda op: op.on(torch.round), _WHOLE),
        Fault("add: truncates its result", "add", _truncated, HALVES),
        Fault("mul: truncates its result", "mul", _truncated, HALVES),
        Fault("matmul: truncates its result", "mm bmm matmul", _truncated, HALVES),
        Fault("round: ties away from zero", "round.default", _formula(lambda x: (x + x.sign() / 2).trunc())),
        Fault("floor division: truncates", "div.Tensor_mode", _with(rounding_mode="trunc"), _WHOLE),
        Fault("nearest: by pixel centres", "upsample_nearest2d.vec", _nearest_by_centres),
    ],
    "Wrong convention": [
        Fault("remainder: sign of the dividend", "remainder", lambda op: torch.fmod(op.x, op.other)),
        Fault("maximum: drops NaN", "maximum", lambda op: torch.fmax(op.x, op.other)),
        Fault("argmax: last of equal values", "argmax", _last_of_ties, _WHOLE),
        Fault(
            "layer_norm: unbiased variance",
            "layer_norm",
            _norm(lambda x, op: (x.var(-1, keepdim=True) + op.eps).sqrt()),
        ),
        Fault("attention: masks with -1e4", _ATTENTION, _finite_mask),
        Fault("attention: causal from the last key", _ATTENTION, _causal_from_the_end),
    ],
}
