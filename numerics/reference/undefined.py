"""Calls on which PyTorch leaves an op's result open, so that two sound backends may differ."""

from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics.model.program.nodes import parts_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.policy.ops import families, family, op_class
from numerics.reference.truth import WideInterpreter

_SHIFTS = families("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
_WRITES = families("index_put index_copy scatter put")
_PICKS = families("topk sort argsort kthvalue median mode")


class _Watcher(WideInterpreter):
    found = False

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        result = super().op(node, op, args, kwargs)
        self.found = self.found or _is_open(node, op, named_arguments(op, args, kwargs), result)
        return result


def is_undefined(program: Program, sample: Sample) -> bool:
    watcher = _Watcher(program)
    watcher.run(program, sample.tensors)
    return watcher.found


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
