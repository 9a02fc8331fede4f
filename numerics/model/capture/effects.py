"""All that one call of a model does: what it returns, what it writes to, and which memory it shares."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numerics._support.arrays import from_bits
from numerics._support.tensors import copy_of, identical
from numerics._support.torch_internals import write_count
from numerics.model.capture.flat import input_names, with_assigned
from numerics.model.program.outputs import ValueKind, kind_of, output_name
from numerics.model.target import Target


@dataclass(frozen=True)
class Effects:
    """Each value has the name that a program gives it, such as `output[0]` or `buffer norm.running_mean`."""

    outputs: Mapping[str, Any]
    """The leaves of the result, and the tensors that were put into arguments."""
    written: Mapping[str, Tensor]
    """The inputs and weights that changed, as they now stand."""
    aliases: frozenset[tuple[str, str]]
    """Each output with each earlier output, input or weight whose memory it shares."""
    seconds: float


def observe_call(
    target: Target, function: Callable[..., Any], modules: Mapping[str, nn.Module], made_from: Any = None
) -> Effects:
    """Call `function` on the call's own sample, which it may change. `modules` hold its weights."""
    inputs: dict[str, Tensor] = {
        output_name(ValueKind.INPUT, name): tensor
        for name, tensor in zip(input_names(target), target.sample.tensors, strict=True)
    }
    held = inputs | _weights(modules)
    # A parameter is too large to keep a copy of, so only its count of writes is watched.
    before = {
        name: write_count(tensor) if kind_of(name) is ValueKind.PARAMETER else copy_of(tensor)
        for name, tensor in held.items()
    }
    start = time.perf_counter()
    outputs = dict(with_assigned(target, function, made_from))
    seconds, held = time.perf_counter() - start, inputs | _weights(modules)
    written = {
        name: copy_of(tensor) for name, tensor in held.items() if _has_changed(tensor, before.get(name))
    }
    owned = {name: owned_copy(output) for name, output in outputs.items()}
    return Effects(owned, written, frozenset(_aliases(outputs, held)), seconds)


def owned_copy(value: Any) -> Any:
    """A plain CPU tensor for a tensor or an array, and a number or text as it is. Else its type's name."""
    if isinstance(value, np.ndarray | np.generic):
        return from_bits(np.asarray(value), value.dtype.name == "bfloat16")
    if isinstance(value, Tensor):
        return copy_of(value).as_subclass(Tensor)
    return value if type(value) in (bool, int, float, str, type(None)) else type(value).__name__


def _weights(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    return {
        output_name(kind, f"{path}.{name}".removeprefix(".")): tensor
        for path, module in modules.items()
        for kind, named in (
            (ValueKind.BUFFER, module.named_buffers),
            (ValueKind.PARAMETER, module.named_parameters),
        )
        for name, tensor in named(recurse=False)
        if _is_plain(tensor) and not tensor.is_inference()
    }


def _is_plain(value: Any) -> bool:
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return is_dense and not (value.is_quantized or value.is_nested)


def _has_changed(tensor: Tensor, before: Tensor | int | None) -> bool:
    if isinstance(before, int):
        return write_count(tensor) != before
    return _is_plain(tensor) and not identical(tensor.cpu(), before)


def _aliases(outputs: Mapping[str, Any], held: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    earlier: dict[int, list[tuple[str, Tensor]]] = {}
    for name, tensor in (*held.items(), *outputs.items()):
        if _is_plain(tensor) and tensor.numel():
            same = earlier.setdefault(tensor.untyped_storage().data_ptr(), [])
            yield from ((name, other) for other, value in same if name in outputs and _overlap(tensor, value))
            same.append((name, tensor))


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage have an element in common, as a compiler's pooled results do not."""
    return bool(np.shares_memory(_addresses(first), _addresses(second)))


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array at the tensor's addresses, on whatever device. It must never be read."""
    layout = {"shape": tuple(tensor.shape), "strides": tuple(n * tensor.itemsize for n in tensor.stride())}
    place = {"version": 3, "data": (tensor.data_ptr(), True), "typestr": f"|V{tensor.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | place))
