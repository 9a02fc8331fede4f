"""What the linter needs of Inductor, symbolic sizes and TorchScript."""

from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from numerics._torch.composites import composite_decompositions


def inductor_decomposed(exported: ExportedProgram) -> ExportedProgram:
    """The graph after Inductor's decompositions, and those of the composite ops that it never sees."""
    import torch._inductor.lowering  # noqa: F401  The decomposition of max pooling needs it imported.
    from torch._inductor.decomposition import select_decomp_table

    return exported.run_decompositions(composite_decompositions() | dict(select_decomp_table()))


def largest_size(size: Any) -> int | None:
    """A size, the upper bound of a symbolic one, or else the size that it was captured with."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound < 2**31 else size.node.hint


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
    return schema.overload_name or "default", [each.name for each in schema.arguments]
