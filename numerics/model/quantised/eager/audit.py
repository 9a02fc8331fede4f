"""Whether the integer kernels of `torch.ao` give what their operands say."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from numerics._support.tensors import identical
from numerics.model.quantised.eager.kernels import KernelCall, floats_of, kernel_call
from numerics.model.quantised.eager.modules import name_of_function
from numerics.model.quantised.records import SATURATION, WRONG_KERNEL, KernelFault, QuantisedOp
from numerics.model.quantised.saturation import TIE, can_saturate, clamps_pairs, pair_evidence

_ROUNDING = 2.0**-20
"""Scaling a sum in float32 errs by less than this, relative to the sum of its terms' sizes."""


class KernelAudit(TorchFunctionMode):
    """Holds each integer kernel's result against its operands."""

    def __init__(self) -> None:
        super().__init__()
        self.used: list[float] = []
        """For each kernel's call."""
        self.kernel_faults: list[KernelFault] = []
        self._path, self._result = "", None

    def again(self, module: nn.Module, path: str, args: Any, kwargs: Any, result: Any) -> None:
        """Repeat the call of a quantised module, which has no state, and judge its kernels."""
        self._path, self._result = path, result
        with self, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module.forward(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        call = kernel_call(name_of_function(func), args, kwargs or {})
        if not (call and call.weight is not None and call.weight.is_quantized and result.numel()):
            return result
        # A trial may have computed the module in float.
        if isinstance(self._result, Tensor) and identical(floats_of(result), floats_of(self._result)):
            self._judge(call, call.weight, result)
        return result

    def _judge(self, call: KernelCall, weight: Tensor, result: Tensor) -> None:
        (given,), w = call.rounded_inputs(), floats_of(weight).double()
        x, step = floats_of(given).double(), given.q_scale()
        exact = call.in_floats([x], w)
        allowed = _ROUNDING * (call.compute(x.abs(), w.abs()) + exact.abs())
        if call.grid:
            (scale, zero), limits = call.grid, torch.iinfo(result.dtype)
            exact = exact.clamp((limits.min - zero) * scale, (limits.max - zero) * scale)
            # Some kernels round the bias to a step of the sum.
            allowed += (0.5 + TIE) * scale + step * float(w.abs().max()) / 127
        else:
            is_tied = ((call.inputs[0].double() / step % 1) - 0.5).abs() < TIE / 10
            allowed += call.compute(is_tied.double() * step, w.abs())
        error = (floats_of(result).double() - exact).abs().nan_to_num(0)
        self.used.append(used := float((error / allowed.clamp(min=1e-30)).max()))
        if used <= 1:
            return
        wrong, whole = int((error > allowed).sum()), weight.int_repr().movedim(1, -1).flatten(1)
        evidence = (
            f"{wrong:,} of its {error.numel():,} results are not what its operands give, "
            f"by {float(error.norm() / exact.norm()):.3g} in relative L2"
        )
        saturates = clamps_pairs() and can_saturate(whole, int(given.int_repr().max()))
        if saturates:
            evidence += f": {pair_evidence(whole)}. Quantise with reduce_range=True"
        op = QuantisedOp(f"{self._path}.weight".removeprefix("."), f"aten.{call.name}", self._path)
        self.kernel_faults.append(KernelFault(op, SATURATION if saturates else WRONG_KERNEL, evidence, used))
