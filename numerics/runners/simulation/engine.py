"""Running any PyTorch code under a policy's `model` rules, as a dispatch mode."""

import contextlib
import traceback
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import HALVES, name_of
from numerics._support.formats.rounding import narrow
from numerics._support.logs import is_verbose
from numerics._support.tensors import map_tensors, results_of, tensors_in
from numerics._support.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    named_arguments,
    pure_form,
    through_shared_kernel,
    with_arguments,
)
from numerics.model.program.locations import calling_line
from numerics.policy.arithmetic import Arithmetic, gpu_name
from numerics.policy.ops import PRODUCTS, families, family
from numerics.policy.rules import Origin, Site
from numerics.runners.simulation.device import Device
from numerics.runners.simulation.interception import SAME_EVERYWHERE, Interceptor, Use
from numerics.runners.simulation.kernels import has_own_kernel, run_kernel
from numerics.runners.simulation.kernels.call import OpCall

Adjustment = Callable[[OpCall], Arithmetic]
_MADE_OF_OPS = families(
    "_trilinear _euclidean_dist dist masked_scatter_backward affine_grid_generator bartlett_window "
    "blackman_window hamming_window hann_window fft_fftfreq fft_rfftfreq conv_tbc celu ldexp mvlgamma"
)
"""Like the `_foreach` ops, these only call other ops. Where a rule selects one, its parts are simulated."""
_LAID_OUT_BY_FORM = ("matmul", "convolution", "softmax", "pointwise")
"""Their floating kernels refuse a call, and lay out its result, whatever its values are."""
_WORTH_KEEPING, _MOST_LAYOUTS = 1 << 12, 1 << 12
_LAYOUTS: dict[object, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}


class Simulation(Interceptor):
    """Gives each op the values that the device would. Shapes, strides and errors stay PyTorch's."""

    def __init__(
        self,
        device: Device,
        seed: int = 0,
        adjust: Adjustment | None = None,
        only: Collection[Use] | None = None,
        trace: bool = False,
    ) -> None:
        super().__init__(device.policy)
        self.device, self._adjust, self._only, self._trace = device, adjust, only, trace or only is not None
        self.gpu = gpu_name(device.gpu or device.policy.tables["device.gpu"].value)
        self._generator = torch.Generator().manual_seed(seed)
        self.where: Site | None = None
        """The graph node that is running, where there is a graph."""
        self.line: tuple[str | None, int | None] | None = None
        self.rules: Counter[Origin] = Counter()
        """How often each rule was used."""
        self.narrow_sums = False
        """Whether a product has had a 16-bit accumulator."""
        self.uses: dict[Use, tuple[Origin, ...]] = {}

    def compute(
        self, op: OpOverload, args: Args, kwargs: Kwargs, dtype: torch.dtype, kind: str | None
    ) -> Any:
        pure = pure_form(op)
        if pure is None:
            self.unmodelled.add(str(op))
            return op(*args, **kwargs)
        inputs = {
            key: value for key, value in kwargs.items() if pure is op or key in named_arguments(pure, (), {})
        }
        site = self.device.site(pure, args, inputs, dtype, self.where)
        how, origins = self.device.arithmetic(site)
        if not origins:
            self.unmodelled.update([site.op] if kind not in SAME_EVERYWHERE else [])
            return _on_cpu(op, args, kwargs)
        if not how.modelled:
            self.report_exempt(site.op)
            return _on_cpu(op, args, kwargs)
        if _is_made_of_ops(site.op, kind, how):
            self.rules.update(origins)
            return through_shared_kernel(self, op, args, kwargs)
        if self._trace:
            use = Use(site.op, site.dtype, *(self.line or calling_line()))
            if self._only is not None and use not in self._only:
                return _on_cpu(op, args, kwargs)
            self.uses.setdefault(use, origins)
        self.rules.update(origins)
        call = OpCall(pure, args, inputs, dtype, how, self.gpu, self._generator)
        call = replace(call, how=self._adjust(call)) if self._adjust else call
        self.narrow_sums |= kind in PRODUCTS and call.how.accumulate in HALVES
        if is_native(call, kind):
            return op(*args, **kwargs)
        try:
            values = self._values(call, kind)  # First, since an op that works in place changes its input.
        except Exception:
            result = _on_cpu(op, args, kwargs)  # A malformed call gets PyTorch's own error.
            self.unmodelled.add(site.op)
            if is_verbose():
                traceback.print_exc()
            return result
        if pure is op:
            return self._filled(_layout_for(call, kind, values), values, call)
        return self._filled(op(*args, **kwargs), values, replace(call, how=Arithmetic()))

    def _values(self, call: OpCall, kind: str | None) -> Any:
        return run_kernel(call, kind)

    def _filled(self, result: Any, values: Any, call: OpCall) -> Any:
        outputs = list(results_of(result))
        for index, (output, value) in enumerate(zip(outputs, results_of(values), strict=False)):
            if isinstance(output, Tensor) and value is not None and output.numel() == value.numel():
                if index and call.how.saved_statistics:
                    outputs[index] = output = output.to(getattr(torch, call.how.saved_statistics))
                value = narrow(value, output.dtype) if value.dtype == torch.float64 else value
                output.copy_(value.reshape(output.shape))
        return type(result)(outputs) if isinstance(result, list | tuple) else result


def _is_made_of_ops(op: str, kind: str | None, how: Arithmetic) -> bool:
    """A pointwise op is rounded once unless its rule asks for `steps`."""
    is_whole = kind == "pointwise" and "steps" not in how.rounds
    return op.startswith("aten._foreach_") or (family(op) in _MADE_OF_OPS and not is_whole)


def is_native(call: OpCall, kind: str | None) -> bool:
    """Whether PyTorch's own kernel already does what the policy says."""
    how = call.how
    if call.dtype != call.working or how.narrow_to:
        return not how.narrow_to and _rounds_once(call)
    if kind == "pointwise":
        divides = call.name in ("div", "hardsigmoid", "hardswish")
        return not (how.function_ulp or how.rounds) and (how.divide == "true" or not divides)
    plain = how == Arithmetic(accumulate=name_of(call.dtype))
    return plain and (kind in ("matmul", "convolution") or not has_own_kernel(str(call.op)))


def _rounds_once(call: OpCall) -> bool:
    """Whether it is one operation on two 16-bit tensors, which PyTorch does in float32 and then rounds."""
    is_plain = call.name in ("add", "sub", "mul") and not (call.kwargs or call.how.function_ulp)
    operands = [value.dtype if isinstance(value, Tensor) else None for value in call.args]
    return is_plain and call.working == torch.float32 and operands == [call.dtype] * 2


def _on_cpu(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch's own kernel, which refuses a layer norm's statistics as `saved_statistics` left them."""
    if op is torch.ops.aten.native_layer_norm_backward.default:
        given = named_arguments(op, args, kwargs)
        like = given["input" if given["weight"] is None else "weight"]
        args, kwargs = with_arguments(
            op, args, kwargs, **{key: given[key].to(like) for key in ("mean", "rstd")}
        )
    return op(*args, **kwargs)


def _layout_for(call: OpCall, kind: str | None, values: Any) -> Any:
    """A result for `values` to fill. PyTorch's own kernel shows its layout once for each form of call."""
    if kind not in _LAID_OUT_BY_FORM or not isinstance(values, Tensor) or values.numel() < _WORTH_KEEPING:
        return _layout_of(call, kind)
    arguments = map_tensors(
        lambda tensor: (tensor.dtype, tensor.shape, tensor.stride()), (call.args, call.kwargs)
    )
    form = call.op, repr(arguments), torch.get_default_dtype()
    if form in _LAYOUTS:
        shape, strides, dtype = _LAYOUTS[form]
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    result = _layout_of(call, kind)
    if isinstance(result, Tensor) and result.numel() == values.numel() and len(_LAYOUTS) < _MOST_LAYOUTS:
        _LAYOUTS[form] = result.shape, result.stride(), result.dtype
    return result


def _layout_of(call: OpCall, kind: str | None) -> Any:
    """PyTorch's own result, for its errors, dtypes and strides."""
    dtypes = {tensor.dtype for tensor in tensors_in((call.args, call.kwargs)) if tensor.is_floating_point()}
    if dtypes != {call.dtype} or call.dtype.itemsize > 2:
        return _on_cpu(call.op, call.args, call.kwargs)
    if kind not in ("matmul", "convolution"):
        with contextlib.suppress(NotImplementedError):
            return call.op(*call.args, **call.kwargs)
    # The CPU has no such half-precision kernel, or a very slow one.
    result = call.run_in(torch.float32)
    return map_tensors(lambda tensor: tensor.to(call.dtype) if tensor.is_floating_point() else tensor, result)
