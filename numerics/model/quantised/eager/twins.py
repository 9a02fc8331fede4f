"""Running a quantised torch model with chosen ops in float.

Each quantised value has a twin, which is what it would be without the quantiser. Twins follow their values
through views, and an op that is left in float is called on them. So nothing is rebuilt, and it does not
matter whether a module, a closure or a graph does the quantising.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from numerics._support.tensors import map_tensors, tensors_in
from numerics.model.program.locations import users_line_inside
from numerics.model.program.nodes import info
from numerics.model.quantised.eager.kernels import KernelCall, floats_of, is_packed, kernel_call, reach_of
from numerics.model.quantised.eager.modules import RunningModules, name_of_function
from numerics.model.quantised.float_weights import FloatWeight, FloatWeights
from numerics.model.quantised.records import Operand, QuantisedOp

_FAKE = re.compile(r".*\.(fake_quant\w*|_fake_quantize_learnable\w*|fused_moving_avg_obs_fake_quant)")
_QUANTISE = re.compile(r".*\.quantize_(per_\w+|affine\w*)")
_DEQUANTISE = re.compile(r".*\.dequantize(_per_\w+|_affine\w*)?")
_MOVES = re.compile(
    "(view|reshape|expand|type)(_as)?|(un)?(flatten|squeeze)|t|T|mT|transpose|permute|contiguous|clone|detach"
    "|data|to|float|half|bfloat16|double|cpu|cuda|dropout|__getitem__|split|chunk|unbind"
)
_SCALING = re.compile("_*(add|r?sub|mul|div|true_divide|neg|clip|clamp(_min|_max)?)_*")
"""The rest of a quantiser that is written out, around its `round`."""
_STATISTICS = re.compile(r"abs|a?min|a?max|aminmax|\w+_like|new_\w+|copy_")
_WEIGHTED = re.compile(r"linear|conv\w*|embedding\w*|matmul|mm|addmm|multi_head_attention_forward")


@dataclass(frozen=True, eq=False)
class _Unquantised:
    exact: Tensor
    operands: tuple[Operand, ...] = ()
    """What was quantised on the way. With none, an op that is left in float gave it."""
    weight: FloatWeight | None = None
    is_written_out: bool = False
    """Whether a `round` or a cast made it, so that scaling is still to come."""
    line: tuple[str, int] | None = None
    maker: QuantisedOp | None = None
    """The op with weights whose result was quantised."""
    path: str = ""
    """The module in which that was done."""


class FloatShadowMode(TorchFunctionMode):
    """One call."""

    def __init__(
        self,
        weights: FloatWeights,
        modules: RunningModules,
        in_float: Callable[[QuantisedOp], bool],
        coarse: Collection[QuantisedOp] = (),
        written_out: bool = False,
        baked: bool = False,
    ) -> None:
        """Of the ops `in_float`, the `coarse` ones keep their quantised weights.

        With `written_out`, a `round` or a cast to 8 bits is a quantiser. With `baked`, a float weight that
        differs from the model's was quantised beforehand.
        """
        super().__init__()
        self._weights, self._modules, self._in_float, self._coarse = weights, modules, in_float, coarse
        self._written_out, self._baked, self._top = written_out, baked, sys._getframe(1)
        self._twins: Any = WeakIdKeyDictionary()
        self._unclamped: Any = WeakIdKeyDictionary()
        self._makers: Any = WeakIdKeyDictionary()
        self.sources: dict[QuantisedOp, set[QuantisedOp]] = {}
        """For each op, those to whose results its quantisers belong. A user must skip these as well."""
        self._counts: Counter[tuple[str, str]] = Counter()
        self.operands: dict[QuantisedOp, list[Operand]] = {}
        self.lost: set[QuantisedOp] = set()
        """The ops whose float weights were not found."""
        self.unknown: set[str] = set()
        """The kernels that have no float form here."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of_function(func)
        if call := kernel_call(name, args, kwargs):
            return self._kernel(call, lambda: func(*args, **kwargs))
        given, short = tensors_in((args, kwargs)), name.rpartition(".")[2]
        if not given or self._modules.is_observing:
            return func(*args, **kwargs)
        if _FAKE.fullmatch(name) or _QUANTISE.fullmatch(name):
            return self._quantised(name, given[0], func(*args, **kwargs), args)
        if _DEQUANTISE.fullmatch(name):
            return self._dequantised(given[0], func(*args, **kwargs))
        for tensor in given:
            self._notice_weight(tensor, is_read=_WEIGHTED.fullmatch(short) is not None)
        twins = [self._twins[value] for value in given if value in self._twins]
        if name.startswith(("quantized.", "aten.quantized_")):
            self.unknown.add(name)
        elif twins and not _STATISTICS.fullmatch(short):
            is_scaled = _SCALING.fullmatch(short) and any(twin.is_written_out for twin in twins)
            if _MOVES.fullmatch(short) or is_scaled or given[0].is_quantized or short.rstrip("_") == "round":
                return self._carried(func, args, kwargs, twins)
            return self._op(short, func, args, kwargs)
        result = self._plain(short, given[0], lambda: func(*args, **kwargs))
        if short.startswith(("relu", "hardtanh")) and given[0] in self._makers:  # Quantisers fuse these.
            self._makers[result] = self._makers[given[0]]
        return result

    def _plain(self, short: str, x: Tensor, run: Callable[[], Any]) -> Any:
        """A call on plain values, which may be the start of a quantiser that is written out."""
        name = short.rstrip("_")
        if not (self._written_out and x.is_floating_point() and name in ("round", "clamp", "clip", "to")):
            return run()
        before = self._unclamped.get(x, x if name == short else x.clone())
        result = run()
        if name in ("clamp", "clip"):
            self._unclamped[result] = before
        elif name == "round" or (result.is_floating_point() and result.itemsize == 1):
            self._twins[result] = _Unquantised(before, is_written_out=True, line=self._line())
        return result

    def _quantised(self, name: str, x: Tensor, result: Tensor, args: Sequence[Any]) -> Tensor:
        earlier = self._twins.get(x) or _Unquantised(x)
        weight, kind = self._weights.find(x, self._modules.path), name.rpartition(".")[2]
        is_weight = weight is not None or isinstance(x, nn.Parameter)
        label = (weight.name if weight else "its weight") if is_weight else f"its input (from {kind})"
        reach = reach_of(result)
        if kind == "fake_quantize_per_tensor_affine" and len(args) == 5:
            reach = float(args[1] * max(args[4] - args[2], args[2] - args[3]))
        has_values = result.is_quantized or _FAKE.fullmatch(name)  # Else `dequantize` will give them.
        operand = Operand(label, x, floats_of(result) if has_values else None, is_weight, reach)
        operands, maker = (*earlier.operands, operand), earlier.maker or self._makers.get(x)
        self._twins[result] = _Unquantised(
            earlier.exact, operands, weight, False, self._line(), maker, self._modules.path
        )
        return result

    def _dequantised(self, x: Tensor, result: Tensor) -> Tensor:
        twin = self._twins.get(x)
        if twin is None or (twin.weight is None and is_packed(x)):
            if not x.is_quantized or self._weights.find(result):
                self._as_weight(result, result)
        elif not twin.operands:
            return twin.exact
        else:
            *earlier, last = twin.operands
            last = (
                replace(last, rounded=result)
                if last.rounded is None and last.exact.shape == result.shape
                else last
            )
            self._twins[result] = replace(twin, operands=(*earlier, last))
        return result

    def _notice_weight(self, tensor: Tensor, is_read: bool) -> None:
        if tensor in self._twins or not is_read:
            return
        if is_packed(tensor):
            self._as_weight(tensor, floats_of(tensor))
        elif self._baked and tensor.ndim > 1:
            found = self._weights.find(tensor, self._modules.path)
            if found and not torch.equal(found.value.to(tensor), tensor):
                self._as_weight(tensor, tensor)

    def _as_weight(self, tensor: Tensor, values: Tensor) -> None:
        weight = self._weights.find(values, self._modules.path)
        if weight or is_packed(tensor):
            exact = weight.value.to(values) if weight else values
            operand = Operand(weight.name if weight else "its weight", exact, values, is_weight=True)
            self._twins[tensor] = _Unquantised(exact, (operand,), weight)

    def _carried(self, func: Any, args: Any, kwargs: Any, twins: list[_Unquantised]) -> Any:
        """The call on the values, and again on their twins, which skip the rounding and the clamps."""
        name, first = name_of_function(func).rpartition(".")[2], twins[0]
        result = func(*args, **kwargs)
        if not (results := tensors_in(result)):
            return result
        is_narrowing = name == "to" and results[0].itemsize < 4 and not results[0].dtype.is_floating_point
        is_narrowing |= name == "to" and results[0].itemsize == 1
        if first.is_written_out and (is_narrowing or name.startswith(("clamp", "clip", "round"))):
            exact = first.exact
        else:
            own = map_tensors(lambda value: self._exact(value, copy=name.endswith("_")), (args, kwargs))
            exact = func(*own[0], **own[1])
        for tensor, other in zip(results, tensors_in(exact), strict=False):
            self._twins[tensor] = replace(first, exact=other)
        return result

    def _exact(self, tensor: Tensor, copy: bool = False) -> Tensor:
        exact = self._twins[tensor].exact if tensor in self._twins else floats_of(tensor)
        return exact.clone() if copy else exact

    def _read(self, tensor: Tensor) -> _Unquantised:
        """The twin of an op's operand. A quantiser that is written out ends here."""
        twin: _Unquantised = self._twins[tensor]
        if not twin.is_written_out:
            return twin
        weight = self._weights.find(twin.exact, self._modules.path)
        operand = Operand(weight.name if weight else "its input", twin.exact, tensor, weight is not None)
        return replace(twin, operands=(operand,), weight=weight)

    def _op(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        twins = {id(tensor): self._read(tensor) for tensor in given if tensor in self._twins}
        if name in ("__get__", "size", "dim", "numel", "stride") or name.startswith("is_"):
            return func(*args, **kwargs)
        operands = [operand for twin in twins.values() for operand in twin.operands]
        if any(map(is_packed, given)) and given[0].is_floating_point() and not is_packed(given[0]):
            operands.append(Operand("its input", given[0], None))
        op = self._noted(name, list(twins.values()), operands)
        self.lost.update(
            op
            for tensor in given
            if is_packed(tensor) and not twins.get(id(tensor), _Unquantised(tensor)).weight
        )
        has_weight = any(operand.is_weight for operand in operands)
        self.sources[op] = {
            twin.maker
            for twin in twins.values()
            if twin.maker and not (has_weight and twin.path == self._modules.path)
        }

        def chosen(tensor: Tensor) -> Tensor:
            if (twin := twins.get(id(tensor))) is None:
                return tensor
            stays = op in self._coarse and any(operand.is_weight for operand in twin.operands)
            return floats_of(tensor) if stays else twin.exact.to(tensor.dtype)

        if self._in_float(op):
            args, kwargs = map_tensors(chosen, (args, kwargs))
        result = func(*args, **kwargs)
        for value in tensors_in(result):  # It wrote to its operand.
            self._twins.pop(value, None)
            if has_weight:
                self._makers[value] = op
        return result

    def _kernel(self, call: KernelCall, run: Callable[[], Tensor]) -> Tensor:
        """A kernel's own rounding of its result is its loss, and not that of the next op."""
        twins = [self._twins[value] for value in call.inputs if value in self._twins]
        operands = [operand for twin in twins for operand in twin.operands]
        weight = rounded = None if call.weight is None else floats_of(call.weight)
        if rounded is not None and (found := self._weights.find(rounded, self._modules.path)):
            weight = found.value.to(rounded)
            operands.append(Operand(found.name, weight, rounded, is_weight=True))
            twins.insert(0, _Unquantised(weight, weight=found))
        op = self._noted(call.name, twins, operands)
        self.lost.update(([op]) if (weight is rounded is not None) else [])
        if is_float := self._in_float(op):
            result = exact = call.in_floats(
                list(map(self._exact, call.inputs)), rounded if op in self._coarse else weight
            )
            if call.grid:
                result = torch.quantize_per_tensor(exact, *call.grid, call.inputs[0].dtype)
                self._twins[result] = _Unquantised(exact)
        else:
            result = run()
        if call.seven_bits is not None:
            own = Operand("its input", call.inputs[0], floats_of(call.rounded_inputs()[0]))
        elif call.grid and is_float:
            own = Operand("its result", exact, floats_of(result), reach=reach_of(result))
        else:
            return result
        self.operands[op].append(own)
        for tensor in call.inputs:  # It narrows what an op in float hands it.
            if tensor in self._twins and not (twin := self._twins[tensor]).operands:
                self.operands[op].append(
                    Operand("its input", twin.exact, floats_of(tensor), reach=reach_of(tensor))
                )
        return result

    def _noted(self, name: str, twins: Sequence[_Unquantised], operands: list[Operand]) -> QuantisedOp:
        """An op with a weight is one however often it is called, and has the float model's place."""
        path, weight = self._modules.path, next((twin.weight for twin in twins if twin.weight), None)
        file, line = self._line() or next((twin.line for twin in twins if twin.line), (None, None))
        if weight:
            place = info(weight.reader)
            op = QuantisedOp(
                weight.name, f"aten.{name}", place.module, place.file or file, place.line or line
            )
        else:
            count = self._counts[path, name] = self._counts[path, name] + 1
            node = f"{path}.{name}".removeprefix(".") + (f"_{count - 1}" if count > 1 else "")
            op = QuantisedOp(node, f"aten.{name}", path, file, line)
        self.operands[op] = operands
        return op

    def _line(self) -> tuple[str, int] | None:
        return users_line_inside(self._top)

    def replaced(self, module: nn.Module, weights: Sequence[Tensor], run: Callable[[str], Any]) -> Any:
        """The result of a module with a closed kernel, if it is left in float. `run` calls the float one."""
        pairs = [
            (self._weights.find(tensor, self._modules.path), tensor) for tensor in map(floats_of, weights)
        ]
        operands = [Operand(found.name, found.value, tensor, True) for found, tensor in pairs if found]
        if not (first := next((found for found, _ in pairs if found), None)):
            return None
        name = type(module).__name__.lower()
        op = self._noted(name, [_Unquantised(first.value, weight=first)], operands)
        self.unknown = {text for text in self.unknown if name.removesuffix("cell")[:9] not in text}
        is_float = self._in_float(op) and op not in self._coarse
        return run(first.name.rpartition(".")[0]) if is_float else None

    def returned(self, outputs: Any) -> Any:
        """The outputs, of which some may come straight from a quantiser."""
        return map_tensors(
            lambda tensor: (
                self._op("output", lambda x: x, (tensor,), {}) if tensor in self._twins else tensor
            ),
            outputs,
        )
