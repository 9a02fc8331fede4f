"""torch's decompositions of ops into others."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from numerics._support.torch_internals import OpOverload, _is_composite

Decompositions = dict[Any, Callable[..., Any]]


def all_composite_decompositions() -> Decompositions:
    """The ATen ops that are defined by other ops, and that export keeps whole unless it is told otherwise."""
    from torch._export.utils import _collect_all_valid_cia_ops_for_aten_namespace, _get_decomp_for_cia

    return {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops_for_aten_namespace()}


def registered_decompositions(names: Iterable[str]) -> Decompositions:
    """torch's decomposition of each named op that has one."""
    from torch._decomp import decomposition_table

    wanted = set(names)
    return {op: function for op, function in decomposition_table.items() if str(op) in wanted}


def trace_decomposed(
    function: Callable[..., Any], inputs: Sequence[Tensor], names: Collection[str]
) -> fx.GraphModule:
    """The function's graph with every composite op, and each of `names` that can be, spelled out."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, registered_decompositions(names), tracing_mode="fake")(*inputs)


def composite_decompositions() -> Decompositions:
    """Those of export's own decompositions that turn a composite op, such as `linear`, into its parts."""
    defaults = torch.export.default_decompositions()
    return {op: way for op, way in defaults.items() if isinstance(op, OpOverload) and _is_composite(op)}


def inductor_decomposed(exported: ExportedProgram) -> ExportedProgram:
    """The graph after Inductor's decompositions, and those of the composite ops that it never sees."""
    import torch._inductor.lowering  # noqa: F401  The decomposition of max pooling needs it imported.
    from torch._inductor.decomposition import select_decomp_table

    return exported.run_decompositions(composite_decompositions() | dict(select_decomp_table()))
