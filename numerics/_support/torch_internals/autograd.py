"""Autograd's graph: its leaves, and which of its nodes is being made or run."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def last_made() -> int:
    """The number of the newest node. Under a dispatch mode, that of the running op has been made."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node() -> tuple[str, int] | None:
    """The name and the number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name().rpartition(":")[2], node._sequence_nr())


def _nodes(outputs: Iterable[Tensor]) -> list[Any]:
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    found: dict[Any, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found[node] = None
            pending += [value for value, _ in node.next_functions]
    return list(found)


def leaves_of(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The tensors that a backward from `outputs` reaches."""
    return [node.variable for node in _nodes(outputs) if hasattr(node, "variable")]
