"""Pointwise ops, ranges and casts."""

import math
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.rounding import narrow
from numerics._support.tensors import map_tensors, tensors_in
from numerics.runners.simulation.kernels import gamma
from numerics.runners.simulation.kernels.call import OpCall
from numerics.runners.simulation.kernels.formulas import FORMULAS
from numerics.runners.simulation.kernels.stepwise import stepwise
from numerics.runners.simulation.summation import accumulator, divided

_WITHIN_ONE = frozenset(("sin", "cos", "tanh", "erf"))
_LEVELS_OFF = frozenset(("tanh", "erf", "expm1"))
_GAMMAS = frozenset(("digamma", "polygamma", "special_zeta"))
_SIXTHS = frozenset(("hardsigmoid", "hardswish"))
_TABULATED = frozenset((*FORMULAS, "exp", "log", "erf", "sin", "cos", "tanh", "rsqrt"))
_BASES = {"log2": 2, "log10": 10}
_MIXER = 0x9E3779B9 - 2**32
_PATTERNS = 1 << 16


def _scalar(value: Any) -> float | None:
    """Devices treat a 0-D tensor as they treat a Python number only if it was one."""
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _by_table(call: OpCall) -> Tensor | None:
    """A function of a large 16-bit tensor, computed once for each value that the dtype has."""
    values = call.first
    if len(tensors_in((call.args, call.kwargs))) > 1 or not isinstance(values, Tensor):
        return None
    if values.dtype != call.dtype or values.itemsize != 2 or values.numel() <= 2 * _PATTERNS:
        return None
    every = torch.arange(_PATTERNS).to(torch.int16).view(values.dtype)
    table = pointwise(replace(call, args=(every, *call.args[1:])))
    places = values.view(torch.int16).flatten().int().bitwise_and_(_PATTERNS - 1)
    return narrow(table, values.dtype).index_select(0, places)


def pointwise(call: OpCall) -> Any:
    if call.how.function_ulp and call.name in _TABULATED and (result := _by_table(call)) is not None:
        return result
    if isinstance(call.first, Tensor) and not any(
        tensor.is_floating_point() for tensor in tensors_in(call.args)
    ):
        call = replace(call, args=(call.first.to(call.dtype), *call.args[1:]))
    if "operands" in call.how.rounds:
        call = replace(call, args=map_tensors(lambda tensor: tensor.to(call.dtype), call.args))
    given, how = call.given, call.how
    if "steps" in how.rounds and call.name in _BASES:
        return _logarithm(call.rounded("steps", call.first.double().log()), _BASES[call.name])
    if how.function_ulp and call.dtype != torch.float64 and not _is_special_power(call):
        if call.name in _GAMMAS:
            return gamma.summed(call)
        if call.name in FORMULAS:
            return FORMULAS[call.name](partial(_library, how.function_ulp), call.first.float(), given)
        return _with_error(call.name, call.run_in(torch.float64, **_operands(call)), how.function_ulp)
    divisor = (
        _scalar(given.get("other")) if call.name == "div" and given.get("rounding_mode") != "floor" else None
    )
    if divisor and how.divide == "reciprocal":
        quotient = divided(call.first.to(call.working), divisor, how)
        return quotient.trunc() if given.get("rounding_mode") else quotient
    if call.name in _SIXTHS and how.divide == "reciprocal":
        values = call.first.to(call.working)
        ramp = (values + 3).clamp_(0, 6)
        return divided(values * ramp if call.name == "hardswish" else ramp, 6, how)
    if (result := stepwise(call)) is not None:
        return result
    scaled = "self" if call.name == "rsub" else "other"
    if "steps" in how.rounds and given.get("alpha", 1) != 1 and isinstance(given.get(scaled), Tensor):
        product = call.rounded("steps", given[scaled].float() * given["alpha"])
        return call.run_in(call.working, **{scaled: product, "alpha": 1})
    return call.run_in(call.working, **_operands(call))


def _operands(call: OpCall) -> dict[str, Any]:
    if "scalar" not in call.how.rounds:
        return {}
    numbers = {key: _scalar(call.given.get(key)) for key in ("other", "exponent", "lambd", "threshold")}
    return {
        key: torch.tensor(value).to(call.dtype).item() for key, value in numbers.items() if value is not None
    }


def _logarithm(natural: Tensor, base: int) -> Tensor:
    """`natural / ln(base)`, rounded once: the product of the two factors' leading bits is exact."""
    scale = 1 / Decimal(base).ln()
    leading, high = torch.tensor(float(scale)).float().item(), natural.float().double()
    rest = (natural - high) * leading + natural * float(scale - Decimal(leading))
    return torch.where(natural.isfinite(), high * leading + rest, natural)


def _is_special_power(call: OpCall) -> bool:
    return call.name == "pow" and _scalar(call.given["exponent"]) in (0, 1, 2, 3, -1, -2, 0.5, -0.5)


def _library(bound: float, name: str, values: Tensor) -> Tensor:
    return _with_error(name, getattr(torch, name)(values.double()), bound)


def _with_error(name: str, exact: Any, bound: float) -> Tensor:
    """Off by up to `bound` steps of float32, mostly by far less, and always alike for one value.

    A result that float32 holds exactly, such as exp(0), stays exact, and so does a limit, such as tanh(10).
    """
    exact = (exact[0] if isinstance(exact, tuple) else exact).double()
    nearest = exact.float()
    size = nearest.abs()
    chance = (size.view(torch.int32) * _MIXER).float().mul_(2.0**-31).pow_(3)
    # A step is from 2**-24 to 2**-23 of the value. The rounding takes the last half step of the bound.
    noisy = torch.addcmul(exact, exact, chance, value=max(bound - 0.5, 0) * 2.0**-24).float()
    spared = ~((exact - nearest).float().abs_().mul_(2.0**33) > size)  # So is what is not finite.
    if name in _WITHIN_ONE:
        noisy.clamp_(-1, 1)
    if name in _LEVELS_OFF:
        spared |= size == 1
    return torch.where(spared, nearest, noisy)


def arange(call: OpCall) -> Tensor:
    """start + step * index in the accumulator's format. `blocked` restarts each block from a stored value."""
    given, dtype = call.given, accumulator(call.how)
    start, step = given.get("start", 0), given.get("step", 1)
    index = torch.arange(math.ceil((given["end"] - start) / step), dtype=torch.float64)
    start, step = (narrow(torch.tensor(value, dtype=torch.float64), dtype).item() for value in (start, step))
    if call.how.order != "blocked":
        return narrow(start + step * index, dtype)
    offset = torch.where(index < len(index) - len(index) % (2 * call.how.block), index % call.how.block, 0)
    base = narrow(start + step * (index - offset), dtype)
    return torch.where(offset == 0, base, narrow(narrow(base, call.dtype).double() + step * offset, dtype))


def linspace(call: OpCall) -> Tensor | None:
    """Filled from both ends, with a step that is held in the accumulator's format.

    Without `steps`, the product and the sum are fused. Integers start from truncated ends.
    """
    count, asked = call.given["steps"], call.given["dtype"]
    if count < 2:
        return None
    whole = asked is not None and not asked.is_floating_point
    start, end = (
        torch.tensor((int if whole else float)(call.given[key]), dtype=accumulator(call.how))
        for key in ("start", "end")
    )
    step = ((end - start) / (count - 1)).double()
    index = torch.arange(count, dtype=torch.float64)
    rising, falling = call.rounded("steps", step * index), call.rounded("steps", step * (count - 1 - index))
    result = torch.where(index < count // 2, start + rising, end - falling)
    return narrow(result, accumulator(call.how)).to(asked) if whole else result


def sign_of(call: OpCall) -> Tensor | None:
    """copysign and signbit, which alone can read the sign of a NaN."""
    key = "other" if call.name == "copysign" else "self"
    if call.how.nan_keeps_sign or not isinstance(signed := call.given[key], Tensor):
        return None
    return call.run_in(call.working, **{key: signed.masked_fill(signed.isnan(), 1)})


def extreme(call: OpCall) -> Tensor | None:
    """maximum, minimum, fmax and fmin. Of two zeros, the CPU takes one by its place."""
    if not call.how.orders_zeros:
        return None
    first, second = call.first, call.given["other"]
    negative = (torch.logical_and if "max" in call.name else torch.logical_or)(
        first.signbit(), second.signbit()
    )
    zero = torch.where(negative, -0.0, 0.0).to(call.working)
    return torch.where((first == 0) & (second == 0), zero, call.op(first, second))


def float_to_int(call: OpCall) -> Tensor | None:
    """Out of range, a cast is undefined. It goes through int32, or int64 for unsigned types."""
    source = call.given.get("src", call.first)
    target = call.first.dtype if "src" in call.given else call.given["dtype"]
    if (
        call.how.float_to_int is None
        or target is None
        or target == torch.bool
        or not source.is_floating_point()
    ):
        return None
    if target.is_floating_point or target.is_complex:
        return None
    through = torch.int64 if target in (torch.int64, torch.uint8, torch.uint32, torch.uint64) else torch.int32
    limits, values = torch.iinfo(through), source.double().trunc()
    outside = values.isnan() | (values < limits.min) | (values >= -float(limits.min))
    result = values.masked_fill(outside, 0).to(through).masked_fill_(outside, limits.min)
    if call.how.float_to_int != "minimum":
        result.masked_fill_(outside & (values > 0), limits.max)
        if call.how.float_to_int == "saturate" and target in (torch.int8, torch.int16):
            result = result.clamp(torch.iinfo(target).min, torch.iinfo(target).max)
        if through == torch.int32 and source.dtype != torch.float64:
            result.masked_fill_(values.isnan(), 0)
    return result.to(target).expand(call.first.shape)
