"""Reading TorchScript modules and graphs."""

from pathlib import Path
from typing import Any

import torch


def load_script(path: Path) -> Any:
    """A saved TorchScript module, with the types of the inputs that it was traced on, if it was."""
    try:
        return torch.jit.load(path, map_location="cpu", _restore_shapes=True)
    except RuntimeError:
        return torch.jit.load(path, map_location="cpu")


def script_graph(script: Any) -> Any:
    """A copy of a graph, or of that of a script module or function, with its calls inlined."""
    graph = getattr(script, "graph", script).copy()
    torch._C._jit_pass_inline(graph)
    return graph


def script_schema(node: Any) -> tuple[str, list[str]] | None:
    """The overload that a TorchScript node calls, and the names of its arguments."""
    try:
        schema = torch._C.parse_schema(node.schema())
    except RuntimeError:
        return None
    return schema.overload_name or "default", [argument.name for argument in schema.arguments]
