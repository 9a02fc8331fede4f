"""The table of ops.

An op is a function. It gets the node's inputs by position and its attributes by name, so an attribute that a
later opset made an input is one parameter. An attribute that it does not name is refused. If it has a
parameter `at`, that is a `NodeCall`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir
from torch import Tensor

from numerics.onnx.ops.dtypes import ONNX_DTYPES

T = TypeVar("T")


F = TypeVar("F", bound=Callable[..., Any])
Ints = Tensor | Sequence[int]


@dataclass(frozen=True)
class Translation:
    """How one ONNX op is computed with torch's."""

    compute: Callable[..., Any]
    parameters: frozenset[str]
    open_ended: bool
    """Whether it hands attributes that it does not name on to another op."""


OPS: dict[str, Translation] = {}


def op(*names: str) -> Callable[[F], F]:
    """Registers a function as `Name` of the standard domain, or as `domain::Name`."""

    def register(compute: F) -> F:
        parameters = inspect.signature(compute).parameters if inspect.isfunction(compute) else {}
        open_ended = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        OPS.update(dict.fromkeys(names, Translation(compute, frozenset(parameters), open_ended)))
        return compute

    return register


def ops(table: Mapping[str, Callable[..., Any]]) -> None:
    for names, compute in table.items():
        op(*names.split())(compute)


@dataclass(frozen=True)
class NodeCall:
    """What an op may need besides its inputs and attributes."""

    node: ir.Node
    opset: int
    run: Callable[[ir.Graph, Sequence[Any]], list[Any]]
    """Runs a body of the node."""

    def wants(self, index: int) -> bool:
        """Whether anything reads that output."""
        outputs = self.node.outputs
        return index < len(outputs) and bool(outputs[index].uses() or outputs[index].is_graph_output())

    def number(self, index: int, tensor: Any) -> Any:
        """That input as a Python number if the file fixes it to one, and otherwise as it is."""
        value = self.node.inputs[index] if index < len(self.node.inputs) else None
        if (
            value is None
            or value.is_graph_input()
            or (fixed := fixed_tensor(value)) is None
            or fixed.size != 1
        ):
            return tensor
        return fixed.numpy().item()

    def declared(self, index: int, tensor: Tensor) -> ir.DataType:
        """That input's dtype. The tensor cannot tell, if it is narrower than a byte."""
        value = self.node.inputs[index]
        source, fixed = value.producer(), fixed_tensor(value)
        if source and source.op_type == "Cast" and not source.attributes["to"].is_ref():
            return ir.DataType(source.attributes["to"].value)
        return (value.dtype if fixed is None else fixed.dtype) or ONNX_DTYPES[tensor.dtype]


def fixed_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The value of an initializer or a `Constant`, unless a function's caller gives it."""
    source = value.producer()
    if source and source.op_type == "Constant" and (plain := source.attributes.get("value")):
        return None if plain.is_ref() else plain.value  # onnx_ir would check it against a slow protocol.
    if source and any(
        attribute.is_ref() or attribute.name == "sparse_value" for attribute in source.attributes.values()
    ):
        return None
    return ir.convenience.get_const_tensor(value)


def listed(values: Any) -> list[Any]:
    """Sizes, axes or counts, from an input or from the attribute that it once was."""
    values = values.tolist() if isinstance(values, Tensor) else () if values is None else values
    return list(values) if isinstance(values, Sequence) else [values]


def single(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value
