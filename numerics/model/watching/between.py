"""Following NaN and inf through the arithmetic between a program's components, such as a scheduler's."""

import contextlib
import math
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
    written_arguments,
)
from numerics.model.program.locations import calling_line
from numerics.policy.ops import op_class

_CASTS = Tensor.float, Tensor.double, Tensor.to, Tensor.type
_MOVES = "movement", "cast"
_HALF_MAX = torch.finfo(torch.float16).max


@dataclass(eq=False)
class Birth:
    """An op outside any module that made NaN or inf of finite operands."""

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
    """Whether the latest value that came of it is spoiled. Masks and limits such as log(0) soon are not."""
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
        self._births: list[Birth] = []
        self._spoiled: dict[int, Birth] = {}
        """By the address of the memory. It counts only for a tensor that is not finite."""
        self._halves: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """The tensors that would be float16 if the components were. Where that would spoil one, its birth
        and its values."""

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with _Upcasts(self._halves), self:
            yield

    def lasting(self) -> list[Birth]:
        """The first of each line whose NaN spoiled a component, or was left when the program ended."""
        births = [birth for birth in self._births if birth.reached or birth.is_alive]
        first = {(birth.file, birth.line, birth.is_simulated): birth for birth in reversed(births)}
        return [birth for birth in births if birth in first.values()]

    def passed_through(self, call: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Hear of a component's call."""
        self.after = call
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
        if not isinstance(op, OpOverload) or is_tracing() or not all(map(is_dense, operands)):
            return op(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        moves = is_random or not operands or op_class(str(op)) in _MOVES
        with without_dispatch_modes():
            inherited = self._births_in(operands)
            in_half = None if is_random else self._in_half(op, args, kwargs)
            written = written_arguments(op, args, kwargs) if is_mutating(op) and not moves else ()
            kept = {id(tensor): tensor.clone() for tensor in tensors_in(written)}
        result = op(*args, **kwargs)
        with without_dispatch_modes():
            before = map_tensors(lambda tensor: kept.get(id(tensor), tensor), (args, kwargs))
            if inherited:
                self._pass_on(inherited, result, moves)
            elif not (moves and op_class(str(op)) != "cast") and not _is_finite(result):
                self._note_birth(op, before, result)
            if in_half is not None:
                self._follow_half(op, operands, result, in_half, moves)
        return result

    def _pass_on(self, births: Sequence[Birth], result: Any, moves: bool) -> None:
        if not _is_finite(result):
            self._spoiled |= dict.fromkeys(map(_address, _floats(result)), births[0])
        for birth in births:
            _update(birth, result, moves)

    def _note_birth(self, op: OpOverload, operands: tuple[Args, Kwargs], result: Any) -> None:
        numbers = [value for value in (*operands[0], *operands[1].values()) if isinstance(value, float)]
        if not (_is_finite(operands) and all(map(math.isfinite, numbers))):
            return
        wide = map_tensors(lambda tensor: tensor.double() if _floats(tensor) else tensor, operands)
        is_cast = op_class(str(op)) == "cast"
        birth = self._born(op, result, is_cast or _is_finite(_attempt(op, *wide)), is_simulated=False)
        # Casting a model turns its masks of -1e9 into -inf, which counts only if it spoils something.
        birth.is_alive &= not is_cast or any(tensor in self._halves for tensor in tensors_in(operands))
        self._spoiled |= dict.fromkeys(map(_address, _floats(result)), birth)

    def _born(self, op: OpOverload, result: Any, overflows: bool, is_simulated: bool) -> Birth:
        what, first = "NaN" if _has_nan(result) else "inf", _floats(result)[0]
        birth = Birth(
            str(op),
            name_of(first.dtype),
            first.device.type,
            *calling_line(),
            self.after,
            what,
            overflows,
            is_simulated,
        )
        _update(birth, result, moves=False)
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

    def _follow_half(
        self, op: OpOverload, operands: Sequence[Tensor], result: Any, half: Any, moves: bool
    ) -> None:
        births = [birth for birth, _ in filter(None, map(self._halves.get, operands))]
        for birth in births:
            _update(birth, half, moves)
        for ours, theirs in zip(tensors_in(half), tensors_in(result), strict=False):
            if _is_finite(ours) or not _is_finite(theirs):
                self._halves.pop(theirs, None)
                if ours.dtype == torch.float16 != theirs.dtype:
                    self._halves[theirs] = None
            elif births:
                self._halves[theirs] = births[0], ours
            else:
                self._halves[theirs] = self._born(op, ours, overflows=True, is_simulated=True), ours


def _update(birth: Birth, result: Any, moves: bool) -> None:
    """A part that is cut from a spoiled tensor, or a test of one, says nothing of the rest."""
    if _floats(result) and not (moves and _is_finite(result)):
        birth.is_alive = _has_nan(result) or (birth.overflows and not _is_finite(result))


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
