"""Casting a program that is already exported, whose Python source is out of reach."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._tensors import results_of
from numerics._torch import OpOverload, named_arguments, with_arguments
from numerics.program.copying import Copier
from numerics.program.graph import INFO, Program, info
from numerics.program.running import Runner


class _Retyper(Runner):
    def seen(self, node: fx.Node, value: Any) -> Any:
        dtypes = tuple(each.dtype if isinstance(each, Tensor) else None for each in results_of(value))
        node.meta[INFO] = replace(info(node), dtypes=dtypes)
        return value


def retyped(program: Program, dtype: str) -> Program:
    """An already exported program in another dtype: each mention of its own becomes `dtype`."""
    result = _replace_dtype(program, getattr(torch, program.dtype), getattr(torch, dtype))
    _Retyper().run(result)
    return replace(result, dtype=dtype)


def _replace_dtype(program: Program, old: torch.dtype, new: torch.dtype) -> Program:
    graph = fx.Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and old in info(node).dtypes:
            given = named_arguments(node.target, node.args, node.kwargs)
            node.args, node.kwargs = with_arguments(
                node.target,
                node.args,
                node.kwargs,
                **({"dtype": new} if given.get("dtype", 0) in (old, None) else {}),
            )
        node.meta[INFO] = node.meta.get(INFO) and replace(
            info(node), dtypes=tuple(new if each == old else each for each in info(node).dtypes)
        )
    cast = Copier(new).tensor
    attributes = {
        name: _replace_dtype(value, old, new) if isinstance(value, Program) else cast(value)
        for name, value in program.attributes.items()
    }
    return replace(program, graph=graph, attributes=attributes, inputs=tuple(map(cast, program.inputs)))
