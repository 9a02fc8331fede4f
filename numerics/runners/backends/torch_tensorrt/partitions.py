"""Reading a graph that Torch-TensorRT has split into engines and PyTorch parts."""

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from numerics._support.formats.floats import name_of
from numerics.model.program.nodes import info, is_work, op_of
from numerics.model.program.program import Program
from numerics.runners.backends.survey import origin_of

_ENGINE, _FALLBACK = "_run_on_acc_", "_run_on_gpu_"
_SEGMENT = "numerics_segment"


def segment_of(node: fx.Node) -> int | None:
    """The number of the engine that holds a node of a `joined` graph."""
    return node.meta.get(_SEGMENT)


def engines_of(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module.named_children() if name.startswith(_ENGINE)}


def joined(module: fx.GraphModule) -> fx.Graph:
    """The lowered graph of a dry run in one piece, without the casts that were put around engines."""
    graph, engines = fx.Graph(), list(engines_of(module))

    def copy(source: fx.Graph, arguments: Iterator[Any] | None, segment: int | None) -> Any:
        values: dict[fx.Node, Any] = {}
        for node in source.nodes:
            args = fx.node.map_arg(node.args, values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder" and arguments is not None:
                values[node] = next(arguments)
            elif node.op == "call_module" and node.target.startswith((_ENGINE, _FALLBACK)):
                number = engines.index(node.target) if node.target in engines else None
                values[node] = copy(getattr(module, node.target).graph, iter(args), number)
            elif node.target is operator.getitem and isinstance(args[0], tuple | list):
                values[node] = args[0][args[1]]
            elif is_work(node) and arguments is None and "val" not in node.meta and engines:
                values[node] = args[0]
            else:
                values[node] = graph.node_copy(node, values.__getitem__)
                values[node].meta[_SEGMENT] = segment if node.op == "call_function" else None

    graph.output(copy(module.graph, None, None))
    return graph


def describe(graph: fx.Graph, program: Program) -> dict[str, Any]:
    """How much of a `joined` graph the engines take, and the tensors that cross their edges."""
    work = list(filter(is_work, graph.nodes))
    return {
        "segments": len({segment_of(node) for node in work} - {None}),
        "compiled_ops": sum(segment_of(node) is not None for node in work),
        "total_ops": len(work),
        "fallback": dict(Counter(op_of(node) for node in work if segment_of(node) is None)),
        "boundaries": list(_boundaries(graph, program)),
    }


def _boundaries(graph: fx.Graph, program: Program) -> Iterator[dict[str, Any]]:
    by_name = {node.name: node for node in program.nodes}
    for node in graph.nodes:
        value = node.meta.get("val")
        if node.op == "get_attr" or not isinstance(value, Tensor):
            continue
        home = segment_of(node)
        readers = {segment_of(user) for user in node.users} - {home}
        crossings = [(home, "output")] if home is not None and readers else []
        crossings += [
            (number, "input") for number in sorted(reader for reader in readers if reader is not None)
        ]
        origin = by_name.get(origin_of(node) or node.name)
        for segment, side in crossings:
            yield {
                "segment": segment,
                "side": side,
                "node": origin.name if origin else None,
                "op": op_of(origin or node),
                "module": info(origin).module if origin else "",
                "dtype": name_of(value.dtype),
                "carried_as": name_of(torch.float32 if value.dtype == torch.float64 else value.dtype),
            }
