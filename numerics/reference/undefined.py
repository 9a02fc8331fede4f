"""Calls on which PyTorch leaves an op's result open, so that two sound backends may differ."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.tensors import is_inexact
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics.model.program.nodes import info, parts_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.policy.ops import families, family, op_class
from numerics.reference.truth import WideInterpreter

_SHIFTS = families("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
_WRITES = families("index_put index_copy scatter put")
_PICKS = families("topk sort argsort kthvalue median mode")
_KINKED: dict[str, tuple[int, ...]] = {"relu6": (0, 6)}
_KINKED |= dict.fromkeys(families("relu leaky_relu prelu _prelu_kernel elu selu abs"), (0,))
_KINKED |= dict.fromkeys(families("clamp clip clamp_min clamp_max hardtanh threshold maximum minimum"), ())
_KINKED |= dict.fromkeys(families("hardswish hardsigmoid"), (-3, 3))
"""The points of each, where its arguments do not give them."""
_REFLECTION = 2
_BOUNDS = "min", "max", "min_val", "max_val", "threshold", "other"


class _Watcher(WideInterpreter):
    def __init__(
        self, program: Program, holds: Callable[[fx.Node, OpOverload, dict[str, Any], Any], bool]
    ) -> None:
        super().__init__(program)
        self._holds, self.found = holds, False

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        result = super().op(node, op, args, kwargs)
        self.found = self.found or self._holds(node, op, named_arguments(op, args, kwargs), result)
        return result


def is_undefined(program: Program, sample: Sample) -> bool:
    (watcher := _Watcher(program, _is_open)).run(program, sample.tensors)
    return watcher.found


def is_on_a_kink(program: Program, sample: Sample) -> bool:
    """Whether a value lies exactly where an elementwise op has two derivatives, as 0 does for `relu`."""
    (watcher := _Watcher(program, _has_two_slopes)).run(program, sample.tensors)
    return watcher.found


def _has_two_slopes(node: fx.Node, op: OpOverload, given: dict[str, Any], _: Any) -> bool:
    if (name := family(str(op))) not in _KINKED or not is_inexact(given["self"]) or info(node).backward:
        return False
    bounds = [given[key] for key in _BOUNDS if given.get(key) is not None]
    return any(bool((given["self"] == bound).any()) for bound in bounds or _KINKED[name])


def _is_open(node: fx.Node, op: OpOverload, given: dict[str, Any], result: Any) -> bool:
    name, source = family(str(op)), given.get("src", given.get("self"))
    if op_class(str(op)) == "cast" and isinstance(source, Tensor) and source.is_floating_point():
        is_whole = not (result.is_floating_point() or result.is_complex() or result.dtype == torch.bool)
        return is_whole and not bool((source.trunc() == result).all())
    if name in _SHIFTS:
        count = torch.as_tensor(given["other"])
        return bool(((count < 0) | (count >= 8 * result.itemsize)).any())
    if name == "searchsorted" and given.get("sorter") is None:
        return bool((given["sorted_sequence"].diff() < 0).any())
    if name.startswith("grid_sampler") and given["padding_mode"] == _REFLECTION:
        return bool((given["grid"].abs() > 2**31).any())  # The reflections are counted in an int.
    if name == "bucketize":
        return bool((given["boundaries"].diff() < 0).any())
    if name in _WRITES and not (given.get("accumulate") or given.get("reduce")):
        return _writes_twice(op, given, result)
    if name in _PICKS and not given.get("stable") and given["self"].ndim:
        passes_on = [node] if name == "argsort" else [part for part in parts_of(node) if part.args[1] == 1]
        ordered = given["self"].sort(given.get("dim", -1)).values
        has_ties = bool((ordered.diff(dim=given.get("dim", -1)) == 0).any())
        return has_ties and any(user.op != "output" for part in passes_on for user in part.users)
    return False


def _writes_twice(op: OpOverload, given: dict[str, Any], result: Tensor) -> bool:
    """Whether an element is given two different values, of which either may stay."""
    key = next((key for key in ("values", "source", "src") if isinstance(given.get(key), Tensor)), None)
    if key is None or given[key].numel() < 2:
        return False
    marks = torch.arange(1, given[key].numel() + 1, dtype=torch.float64).view(given[key].shape)
    written = op(**{**given, "self": torch.zeros(result.shape, dtype=torch.float64), key: marks})
    asked = given["index"].numel() if "scatter" in str(op) else marks.numel()
    return len(written[written > 0].unique()) < asked
