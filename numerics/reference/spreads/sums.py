"""Ops that are sums of products of their inputs. Their magnitude is the op on absolute inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.tensors import is_inexact, map_tensors, tensors_in
from numerics.reference.spreads.spread import LANES, Amount, Spread, WideCall, rounded, size_of, summed

_MATMUL_RUN = 512
"""BLAS kernels add about this many products in a row."""
_IN_SEQUENCE = 2**62
"""Scans and scatters add one term after another by their nature."""
_LEFT = {"addmm": "mat1", "_addmm_activation": "mat1", "addmv": "mat", "baddbmm": "batch1"}
_ONE_STEP = frozenset(("matmul", "linear", "inner", "vdot", *_LEFT))


def _on(call: WideCall, change: Callable[[Tensor], Tensor], factor: Callable[[Any], Any]) -> tuple[Any, ...]:
    def operand(tensor: Tensor) -> Tensor:
        return change(tensor) if is_inexact(tensor) else tensor

    changes = {key: map_tensors(operand, value) for key, value in call.given.items() if tensors_in(value)}
    scalars = {key: factor(call.given[key]) for key in ("alpha", "beta", "value") if key in call.given}
    return call.again(**changes | scalars)


def magnitudes(call: WideCall) -> list[Tensor]:
    return [size_of(value) for value in _on(call, size_of, abs) if is_inexact(value)]


def _counted(call: WideCall) -> Amount:
    """The number of terms in each result: the op on ones."""
    ones = _on(call, lambda tensor: torch.ones(tensor.shape, dtype=torch.float64), lambda _: 1)
    return next(size_of(one) for one in ones if is_inexact(one))


def plain(call: WideCall) -> list[Spread]:
    """sum, mean and the like."""
    return [summed(call.terms_per_result(), magnitudes(call)[0], size_of(call.results[0]))]


def running(call: WideCall) -> list[Spread]:
    """cumsum, where the k-th result has k terms."""
    return [summed(_counted(call), magnitudes(call)[0], size_of(call.results[0]), _IN_SEQUENCE)]


def scattered(call: WideCall) -> list[Spread]:
    size, how = size_of(call.results[0]), call.given.get("reduce", "sum")
    overwrites = call.name in ("index_put", "put") and not call.given["accumulate"]
    if overwrites or how in ("amax", "amin", "max", "min") or call.given.get("mode") == 2:
        return [Spread()]
    if how in ("prod", "multiply"):
        return [summed(max(tensor.numel() for tensor in tensors_in(call.args)), size, size)]
    counting: dict[str, Any] = {"reduce": "sum"} if how == "mean" and call.name == "scatter_reduce" else {}
    counting = {"mode": 0} if "mode" in call.given else counting
    ones = replace(call, args=(), kwargs=call.given | counting)
    terms = (
        max(t.numel() for t in tensors_in(call.args)) if how == "mean" and not counting else _counted(ones)
    )
    return [summed(terms, magnitudes(call)[0], size, _IN_SEQUENCE)]


def product(call: WideCall) -> list[Spread]:
    """Matmul and convolution."""
    if call.name == "convolution_backward":
        terms = max(call.first.numel() // max(call.first.shape[1], 1), call.given["weight"].numel())
        sizes = _on(call, size_of, abs)
        pairs = zip(sizes, call.results, strict=True)
        return [_product(call, terms, m, size_of(r), True) if r is not None else Spread() for m, r in pairs]
    given, magnitude, size = call.given, magnitudes(call)[0], size_of(call.results[0])
    if call.name == "convolution":
        weight, bias = given["weight"], given["bias"]
        transposed = given.get("transposed", "transpose" in str(call.op))
        terms = weight.numel() / max(weight.shape[1] * given["groups"] if transposed else weight.shape[0], 1)
        added = 0.0 if bias is None else size_of(bias).reshape(-1, *[1] * (weight.ndim - 2))
        return [_product(call, terms, magnitude, size, transposed) + Spread(inner=added)]
    if call.name not in _ONE_STEP:
        staged = call.name != "tensordot" and len(given.get("tensors", ())) != 2
        return [_product(call, _counted(call), magnitude, size, staged)]
    left = given[_LEFT[call.name]] if call.name in _LEFT else call.first
    addend = given["self"] * given["beta"] if call.name in _LEFT else given.get("bias")
    spread = _product(call, left.shape[-1] if left.ndim else 1, magnitude, size, False)
    # A bias may be added after the product has been rounded.
    return [spread + Spread(inner=0.0 if addend is None else size_of(addend))]


def _product(call: WideCall, terms: Amount, magnitude: Tensor, size: Tensor, staged: bool) -> Spread:
    """`staged` is for ops that PyTorch computes as several products, rounding each."""
    inner = 2 * magnitude / torch.as_tensor(terms).clamp(min=1).sqrt() if staged else 0.0
    # Kernels for a few rows do not work in blocks, and only share a long sum among a vector's lanes.
    run = max(_MATMUL_RUN, int(torch.as_tensor(terms).max()) // LANES)
    return replace(summed(terms, magnitude, size, run, call.block), inner=inner, products=magnitude)


def pooled(call: WideCall) -> list[Spread]:
    window = call.given.get("kernel_size")
    dims = next((dims for dims in (1, 2, 3) if f"{dims}d" in call.name), 2)
    terms = max(window) ** dims if window else 2 * call.terms_per_result()
    return [summed(terms, magnitudes(call)[0], size_of(call.results[0]))]


def interpolated(call: WideCall) -> list[Spread]:
    """A coordinate errs by a share of the image's size, and moves the result along the steepest edge."""
    source = size_of(call.first)
    if not source.numel():
        return [Spread()]
    peak = source.amax(tuple(range(2, source.ndim)), keepdim=True)
    return [rounded(peak * (2 * max(source.shape[2:]) + 4)) + Spread(inner=peak)]
