"""Digests of a program and of tensors, which are the same in every process and on every machine."""

import contextlib
import hashlib
import inspect
import json
import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from numerics._support.torch_internals import OpOverload, defining_function, named_arguments
from numerics.model.program.nodes import info, op_of
from numerics.model.program.program import Program
from numerics.policy.ops import family

_UNCHANGING = frozenset(("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy"))
_RESHAPES = frozenset(("_unsafe_view", "reshape", "view"))
_PLACEMENT = frozenset(("device", "layout", "memory_format", "non_blocking", "pin_memory"))
_OPEN_END = 2**63 - 1
_weights: "weakref.WeakKeyDictionary[Program, str]" = weakref.WeakKeyDictionary()


def digest(*parts: Any) -> str:
    """Of JSON's own types. Anything else counts by its `repr`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def bytes_of(tensor: Tensor) -> np.ndarray:
    """The bytes of the elements, in row-major order."""
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().cpu().to_dense()
    flat = plain.resolve_conj().resolve_neg().reshape(-1)
    return (
        (flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8).numpy()
    )


def tensors_digest(tensors: Iterable[Any]) -> str:
    """Of dtypes, shapes, strides and values. All NaNs count as one, as processors cast them differently."""
    return digest(*(_tensor(tensor) if isinstance(tensor, Tensor) else tensor for tensor in tensors))


def _tensor(tensor: Tensor) -> list[Any]:
    steps = tensor.stride() if tensor.layout == torch.strided and tensor.numel() else ()
    strides = [step for step, size in zip(steps, tensor.shape, strict=False) if size > 1]
    values = tensor.detach().to_dense()
    if values.is_floating_point() and values.itemsize > 1 and bool((nans := values.isnan()).any()):
        values = values.masked_fill(nans, math.nan)
    content = hashlib.sha256(bytes_of(values).data).hexdigest()
    return [str(tensor.dtype), str(tensor.layout), list(tensor.shape), strides, content]


def weights_digest(program: Program) -> str:
    if program not in _weights:
        held = (program.weights[name] for name in _attributes(program))
        _weights[program] = tensors_digest(
            weights_digest(other) if isinstance(other, Program) else other for other in held
        )
    return _weights[program]


def _attributes(program: Program) -> dict[str, int]:
    """Numbered by first use, since their names and their order depend on the version of torch."""
    used = (source for node in program.nodes for source in node.all_input_nodes if source.op == "get_attr")
    return {name: index for index, name in enumerate(dict.fromkeys(str(node.target) for node in used))}


def graph_digest(program: Program, loosely: bool = False) -> str:
    """Of the ops, their arguments, dtypes and wiring. Names, source lines and weights play no part.

    `loosely` also leaves out what versions of torch export differently, and what changes no value: checks,
    copies, casts to the same dtype, whole slices, and the spelling of casts and reshapes.
    """
    attributes = _attributes(program)
    found: dict[fx.Node, str] = {}
    inputs = 0
    for node in program.nodes[:-1]:
        if node.op == "placeholder":
            found[node], inputs = digest("input", inputs, info(node).dtypes), inputs + 1
        elif node.op == "get_attr":
            held = program.weights[str(node.target)]
            kind = graph_digest(held, loosely) if isinstance(held, Program) else info(node).dtypes
            found[node] = digest("attribute", attributes.get(str(node.target)), kind)
        else:
            found[node] = _call(node, found, loosely)
    outputs = _spelled(program.nodes[-1].args[0], found)
    return digest(outputs, program.default_dtype, None if loosely else sorted(found.values()))


def _spelled(value: Any, found: dict[fx.Node, str]) -> Any:
    if isinstance(value, fx.Node):
        return {"node": found[value]}
    if isinstance(value, list | tuple):
        return [_spelled(item, found) for item in value]
    if isinstance(value, dict):
        return {str(key): _spelled(item, found) for key, item in value.items()}
    return _tensor(value) if isinstance(value, Tensor) else repr(value)


def _call(node: fx.Node, found: dict[fx.Node, str], loosely: bool) -> str:
    op, result = node.target, (info(node).dtypes, info(node).eager)
    if not isinstance(op, OpOverload):
        return digest(op_of(node), _spelled((node.args, node.kwargs), found), result)
    given = named_arguments(op, node.args, node.kwargs)
    if loosely and op.namespace == "aten" and node.args and isinstance(first := node.args[0], fx.Node):
        name, is_cast = op_of(node).split(".")[1], family(op_of(node)) == "to"
        if info(first).dtypes == info(node).dtypes and (is_cast or _changes_nothing(name, given)):
            return found[first]
        if is_cast or name in _RESHAPES:
            shape = None if is_cast else _spelled(node.args[1:], found)
            return digest("cast" if is_cast else "reshape", found[first], shape, result)
    # An argument that a later torch adds has a default, so defaults are left out.
    defaults = _spelled(named_arguments(op, (), {}), found)
    arguments = {
        key: value
        for key, value in _spelled(given, found).items()
        if value != defaults[key] and not (loosely and key in _PLACEMENT)
    }
    return digest(op_of(node), _source(op), arguments, result)


def _changes_nothing(name: str, given: dict[str, Any]) -> bool:
    if name == "slice":
        return given["start"] in (None, 0) and given["end"] in (None, _OPEN_END) and given["step"] == 1
    return name in _UNCHANGING or (name == "dropout" and (given["train"] is False or given["p"] == 0))


def _source(op: OpOverload) -> str | None:
    """A custom op's name does not say what it computes."""
    if op.namespace != "aten" and (function := defining_function(op)):
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(function)
    return None
