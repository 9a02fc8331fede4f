"""Casting a program that is already exported, whose Python source is out of reach."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from numerics._support.formats.precision import Precision
from numerics._support.tensors import results_of
from numerics._support.torch_internals import OpOverload, named_arguments, with_arguments
from numerics.model.capture.copier import Copier
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import INFO, info
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights


class _Retyper(Interpreter):
    def seen(self, node: fx.Node, value: Any) -> Any:
        dtypes = tuple(result.dtype if isinstance(result, Tensor) else None for result in results_of(value))
        node.meta[INFO] = replace(info(node), dtypes=dtypes)
        return value


def retyped(program: Program, precision: Precision, sample: Sample) -> Program:
    """An already exported program in another dtype: each mention of its own becomes that one."""
    result = _replace_dtype(program, getattr(torch, program.dtype), precision)
    _Retyper().run(result, [Copier(precision).tensor(tensor) for tensor in sample.tensors])
    return result


def _replace_dtype(program: Program, old: torch.dtype, precision: Precision) -> Program:
    graph, new = program.copy()[0].graph, getattr(torch, precision.stored(old))
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and old in info(node).dtypes:
            given = named_arguments(node.target, node.args, node.kwargs)
            if given.get("dtype", 0) in (old, None):
                node.args, node.kwargs = with_arguments(node.target, node.args, node.kwargs, dtype=new)
        node.meta[INFO] = node.meta.get(INFO) and replace(
            info(node), dtypes=tuple(new if dtype == old else dtype for dtype in info(node).dtypes)
        )
    copier = Copier(precision, share=(nn.Parameter, Tensor), deferral="lazy")
    copier.expect(program.weights.tensors())
    weights = {
        name: _replace_dtype(value, old, precision)
        if isinstance(value, Program)
        else copier.weight(value, precision)
        for name, value in program.weights.items()
    }
    return replace(program, graph=graph, weights=Weights(weights))
