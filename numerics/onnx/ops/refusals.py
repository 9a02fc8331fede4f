"""What cannot be computed is refused by name."""

from collections.abc import Mapping
from typing import Any, TypeVar

import onnx_ir as ir

T = TypeVar("T")


class Unsupported(Exception):
    """Raised by an op. The message is the attribute or dtype in the way, as a noun phrase."""


class UnknownOp(Exception):
    """A node whose op, attribute or dtype has no translation."""

    def __init__(self, node: ir.Node, obstacle: str = "") -> None:
        self.node, self.op = node, f"{node.domain or 'ai.onnx'}::{node.op_type}"
        where = f" (node {node.name})" if node.name else ""
        super().__init__(f"{self.op}{where} cannot be computed" + (f" with {obstacle}" if obstacle else ""))


def choose(attribute: str, value: Any, choices: Mapping[Any, T]) -> T:
    if value not in choices:
        raise Unsupported(f"{attribute} = {value}")
    return choices[value]


def refuse(**given: Any) -> None:
    """For inputs and attributes that are only understood when absent or zero."""
    for name, value in given.items():
        if value is not None and (not isinstance(value, int | float) or value):
            raise Unsupported(name)
