"""Keeping source lines from a compiler's backend with no graph break, which would hide other lines too."""

import contextlib
import re
from collections.abc import Callable, Collection
from typing import Any
from unittest import mock

from torch import Tensor, fx
from torch.fx.passes.split_module import split_module

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def withholding(lines: Collection[tuple[str, int]]) -> contextlib.AbstractContextManager[Any]:
    """Dynamo captures all that it would. The backend then gets the pieces between these lines' ops."""
    from torch._dynamo.output_graph import OutputGraph

    whole = OutputGraph.call_user_compiler

    def in_pieces(output: Any, graph: fx.GraphModule, examples: list[Tensor]) -> Any:
        numbers, number = dict[fx.Node, int](), 0
        for node in (node for node in graph.graph.nodes if node.op.startswith("call_")):
            frames = _FRAME.findall(node.meta.get("stack_trace") or "")
            is_withheld = any((file, int(line)) in lines for file, line in frames)
            numbers[node] = number = number + (number % 2 != is_withheld)  # The odd pieces are eager.
        if not number:
            return whole(output, graph, examples)
        split = split_module(graph, graph, lambda node: numbers.get(node, 0), keep_original_order=True)
        for name, piece in list(split.named_children()):
            if isinstance(piece, fx.GraphModule) and re.fullmatch(r"submod_\d*[02468]", name):
                delattr(split, name)
                setattr(split, name, _compiled_when_called(piece, output.compiler_fn))
        return split.forward

    return mock.patch.object(OutputGraph, "call_user_compiler", in_pieces)


def _compiled_when_called(piece: fx.GraphModule, backend: Callable[..., Any]) -> Callable[..., Any]:
    """Only then are its inputs known. A backend takes a graph that returns a tuple."""
    output, built = piece.graph.output_node(), dict[Any, Callable[..., Any]]()
    if is_single := isinstance(output.args[0], fx.Node):
        output.args = (output.args,)
    for node in piece.graph.nodes:
        node.meta.clear()
    piece.recompile()

    def call(*args: Any) -> Any:
        key = tuple((one.shape, one.stride()) if isinstance(one, Tensor) else repr(one) for one in args)
        if key not in built:
            built[key] = backend(piece, list(args))
        return built[key](*args)[0] if is_single else built[key](*args)

    return call
