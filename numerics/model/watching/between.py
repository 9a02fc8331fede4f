"""Following NaN and inf through the arithmetic between a program's components, such as a scheduler's."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from numerics._support.formats.floats import name_of
from numerics._support.tensors import map_tensors, tensors_in
from numerics._support.torch_internals import (
    Args,
    DispatchMode,
    Kwargs,
    OpOverload,
    is_mutating,
    is_tracing,
    without_dispatch_modes,
    write_count,
    written_arguments,
)
from numerics._support.torch_internals.module_calls import base_of
from numerics.model.program.locations import calling_frame, calling_line
from numerics.policy.ops import family, op_class

_CASTS = Tensor.float, Tensor.double, Tensor.to, Tensor.type
_LAYERS = "matmul", "convolution", "norm"
_MASKS = "where", "masked_fill", "index_put"
_HALF_MAX = torch.finfo(torch.float16).max


@dataclass(eq=False)
class Birth:
    """An op outside any module that made NaN or inf of finite data."""

    op: str
    dtype: str
    device: str
    file: str
    line: int
    after: str | None
    """The call of a component that came last before it."""
    what: str
    """`NaN` or `inf`."""
    overflows: bool
    """Whether its result is finite in float64."""
    is_simulated: bool
    """Whether the program ran wider, and this is what the op gives on its operands in float16."""
    is_alive: bool = False
    """Whether the latest data that came of it is spoiled. Masks and limits such as log(0) soon are not."""
    reached: str | None = None
    """The call of a component that it spoiled."""


def is_dense(value: Any) -> bool:
    """Whether it is a tensor whose values can be read in the ordinary way."""
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return is_plain and not (value.is_meta or value.is_nested or value.is_quantized)


def _floats(value: Any) -> list[Tensor]:
    return [
        tensor
        for tensor in tensors_in(value)
        if is_dense(tensor) and tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()
    ]


def peak(value: Any) -> float:
    """The largest magnitude among the floating tensors in `value`. NaN counts as infinite."""
    ends = (abs(float(end)) for tensor in _floats(value) for end in tensor.detach().aminmax())
    return max((math.inf if math.isnan(end) else end for end in ends), default=0.0)


def _is_finite(value: Any) -> bool:
    return peak(value) < math.inf


def _has_nan(value: Any) -> bool:
    return any(bool(tensor.isnan().any()) for tensor in _floats(value))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _attempt(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """The result of an op on operands of ours, or None where it refuses their dtypes."""
    with contextlib.suppress(RuntimeError):
        return op(*args, **kwargs)
    return None


class Between(DispatchMode):
    """Finds the births of NaN and inf that last, as the program runs and as it would in float16."""

    def __init__(self) -> None:
        super().__init__()
        self.after: str | None = None
        self.outside: dict[str, str] = {}
        """A claim for each function that does a model's own arithmetic here, with its reason."""
        self._births: list[Birth] = []
        self._data: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """The tensors that come of a component's outputs. An unused NaN in any other does no harm."""
        self._spoiled: dict[int, Birth] = {}
        """By the address of the memory. It counts only for a tensor that is not finite."""
        self._halves: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """The tensors that would be float16 if the components were. Where that would spoil one, its birth
        and its values."""
        self._writes: Counter[int] = Counter()
        """By the address of the memory."""

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with _Upcasts(self._halves), self:
            yield

    def lasting(self) -> list[Birth]:
        """The first of each line whose NaN spoiled a component, or was left when the program ended."""
        births = [birth for birth in self._births if birth.reached or birth.is_alive]
        first = {(birth.file, birth.line, birth.is_simulated): birth for birth in reversed(births)}
        return [birth for birth in births if birth in first.values()]

    def writes_to(self, tensor: Tensor) -> int:
        """A number that grows with each write. A tensor's own count misses those made through `.data`."""
        own = 0 if tensor.is_inference() else write_count(tensor)
        return own + (self._writes[_address(tensor)] if self._writes and tensor.numel() else 0)

    def is_spoiled(self, inputs: Sequence[Tensor]) -> bool:
        """Whether they hold NaN, or an inf that came of a component's outputs and so is no mask."""
        return _has_nan(inputs) or not _is_finite([tensor for tensor in inputs if tensor in self._data])

    def passed_through(self, call: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Hear of a component's call."""
        self.after = call
        self._data.update(dict.fromkeys(outputs))
        for birth in self._births_in(inputs):
            birth.is_alive = False
            birth.reached = birth.reached or (None if _is_finite(outputs) else call)
        for birth, _ in filter(None, map(self._halves.get, inputs)):
            birth.reached = birth.reached or call
        for tensor in _floats([*outputs, *(given for given in inputs if given.dim() > 1)]):
            # One that is out of range is a mask, or fails the component that gave it.
            if tensor.dtype == torch.float32 and peak(tensor) <= _HALF_MAX:
                self._halves.setdefault(tensor, None)

    def _births_in(self, value: Any) -> list[Birth]:
        known = [tensor for tensor in _floats(value) if _address(tensor) in self._spoiled]
        return [self._spoiled[_address(tensor)] for tensor in known if not _is_finite(tensor)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        operands = tensors_in((args, kwargs))
        if not (isinstance(op, OpOverload) and operands and all(map(is_dense, operands))) or is_tracing():
            return op(*args, **kwargs)
        is_random, kind = torch.Tag.nondeterministic_seeded in op.tags, op_class(str(op))
        computes = not is_random and kind != "movement"
        with without_dispatch_modes():
            inherited = self._births_in(operands)
            in_half = None if is_random else self._in_half(op, args, kwargs)
            written = tensors_in(written_arguments(op, args, kwargs))
            self._writes.update(map(_address, written))
            kept = {id(tensor): tensor.clone() for tensor in written if computes and kind != "cast"}
        result = op(*args, **kwargs)
        with without_dispatch_modes():
            if any(tensor in self._data for tensor in operands):
                self._data.update(dict.fromkeys(tensors_in(result)))
            if inherited:
                self._pass_on(op, inherited, result)
            elif computes and not _is_finite(result):
                self._note_birth(op, map_tensors(lambda one: kept.get(id(one), one), (args, kwargs)), result)
            if in_half is not None:
                self._follow_half(op, operands, result, in_half)
            if computes and kind != "cast":
                self._note_own_arithmetic(kind, operands)
        return result

    def _note_own_arithmetic(self, kind: str | None, operands: Sequence[Tensor]) -> None:
        """A model's `forward` that was called directly, or a layer's weights that another method applies."""
        frame = calling_frame()
        weights = [one for one in operands if isinstance(base_of(one), nn.Parameter)]
        is_layer = kind in _LAYERS and 0 < len(weights) < len(operands)
        is_forward = frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module)
        if is_layer or is_forward:
            self.outside.setdefault(
                f"outside:{frame.f_code.co_qualname.rpartition('<locals>.')[2]}",
                f"a model's own arithmetic at {frame.f_code.co_filename}:{frame.f_lineno} ran outside any "
                "module's call, so it was not recorded. Call the module as model(x), or judge that function",
            )

    def _pass_on(self, op: OpOverload, births: Sequence[Birth], result: Any) -> None:
        if not _is_finite(result):
            self._spoiled |= dict.fromkeys(map(_address, _floats(result)), births[0])
        for birth in births:
            self._update(birth, op, result, result)

    def _update(self, birth: Birth, op: OpOverload, values: Any, result: Any) -> None:
        """A part that is cut from a spoiled tensor, or a test of one, says nothing of the rest."""
        cuts = op_class(str(op)) == "movement" and not is_mutating(op) and family(str(op)) not in _MASKS
        if _floats(values) and not (cuts and _is_finite(values)):
            is_spoiled = _has_nan(values) or (birth.overflows and not _is_finite(values))
            birth.is_alive = is_spoiled and any(tensor in self._data for tensor in tensors_in(result))

    def _note_birth(self, op: OpOverload, operands: tuple[Args, Kwargs], result: Any) -> None:
        numbers = [value for value in (*operands[0], *operands[1].values()) if isinstance(value, float)]
        # An inf or a NaN that was not computed here, such as a table's, is at fault where it meets data.
        is_clean = _is_finite(operands) and all(map(math.isfinite, numbers))
        data = [tensor for tensor in tensors_in(operands) if tensor in self._data]
        if not (is_clean or (data and _has_nan(result) and not _has_nan(data))):
            return
        wide = map_tensors(lambda tensor: tensor.double() if _floats(tensor) else tensor, operands)
        overflows = op_class(str(op)) == "cast" or _is_finite(_attempt(op, *wide))
        birth = self._born(op, result, result, overflows)
        self._spoiled |= dict.fromkeys(map(_address, _floats(result)), birth)

    def _born(self, op: OpOverload, values: Any, result: Any, overflows: bool) -> Birth:
        """`values` are the op's `result`, or what that would be in float16."""
        what, first = "NaN" if _has_nan(values) else "inf", _floats(values)[0]
        place = str(op), name_of(first.dtype), first.device.type, *calling_line()
        birth = Birth(*place, self.after, what, overflows, is_simulated=values is not result)
        self._update(birth, op, values, result)
        self._births.append(birth)
        return birth

    def _in_half(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """What the op would give if the components were float16. None where that would not concern it."""

        def half(tensor: Tensor) -> Tensor:
            if tensor not in self._halves:
                return tensor.clone() if is_mutating(op) else tensor
            spoiled = self._halves[tensor]
            return spoiled[1].clone() if spoiled else tensor.half()

        if not any(tensor in self._halves for tensor in tensors_in((args, kwargs))):
            return None
        return _attempt(op, *map_tensors(half, (args, kwargs)))

    def _follow_half(self, op: OpOverload, operands: Sequence[Tensor], result: Any, half: Any) -> None:
        births = [birth for birth, _ in filter(None, map(self._halves.get, operands))]
        for birth in births:
            self._update(birth, op, half, result)
        for ours, theirs in zip(tensors_in(half), tensors_in(result), strict=False):
            if _is_finite(ours) or not _is_finite(theirs):
                self._halves.pop(theirs, None)
                if ours.dtype == torch.float16 != theirs.dtype:
                    self._halves[theirs] = None
            else:
                self._halves[theirs] = births[0] if births else self._born(op, ours, theirs, True), ours


class _Upcasts(TorchFunctionMode):
    """Sees a cast of float32 to float32, which runs no op, and after which a value would stay wide."""

    def __init__(self, halves: WeakIdKeyDictionary) -> None:
        super().__init__()
        self._halves = halves

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _CASTS or torch.compiler.is_compiling() or result is not args[0]:
            return result
        asked = (*args[1:], *(kwargs or {}).values())
        if self._halves.get(result, True) is None and (not asked or any(a is torch.float32 for a in asked)):
            with without_dispatch_modes():
                return result.view_as(result)
        return result
