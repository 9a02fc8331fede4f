"""Running and capturing on the CPU what was written or exported for CUDA."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from numerics._support.tensors import copy_of, map_tensors, tensors_in
from numerics._support.torch_internals import Args, Kwargs, without_dispatch_modes
from numerics._support.torch_internals.graph_edits import copied_graphs, graph_modules, with_graphs
from numerics.model.program.nodes import move_graph, reshape_for_view

CPU = torch.device("cpu")


class OnCpu(TorchFunctionMode):
    """Gives the CPU to code that asks for CUDA, and CPU copies of the CUDA tensors that it reaches."""

    def __init__(self) -> None:
        super().__init__()
        self.met_cuda = False
        self._copies = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # As it is in the branches of `torch.cond`.
            return func(*args, **kwargs)
        if func is Tensor.cuda:
            layout = {key: argument for key, argument in kwargs.items() if key == "memory_format"}
            func, args, kwargs = Tensor.to, (args[0], "cuda"), layout
        if func is Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            self.met_cuda, args = True, (args[0], CPU, *args[2:])
        if _is_cuda(kwargs.get("device")):
            self.met_cuda, kwargs = True, {**kwargs, "device": CPU}
        if torch.cuda.is_initialized() and any(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
            self.met_cuda, (args, kwargs) = True, map_tensors(self._copy, (args, kwargs))
        return func(*args, **kwargs)

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda and tensor not in self._copies:
            with without_dispatch_modes():
                self._copies[tensor] = copy_of(tensor)
        return self._copies.get(tensor, tensor)


def _is_cuda(device: object) -> bool:
    """A bare number is the index of a GPU."""
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def names_cuda(exported: ExportedProgram) -> bool:
    """Whether its graphs take, hold or make a tensor there."""
    nodes = [node for module in graph_modules(exported.graph_module).values() for node in module.graph.nodes]
    named = (
        value for node in nodes for value in (*node.args, *node.kwargs.values()) if type(value) is not int
    )
    held = tensors_in([node.meta.get("val") for node in nodes])
    return any(map(_is_cuda, named)) or any(tensor.is_cuda for tensor in held)


def exported_for(
    exported: ExportedProgram, device: torch.device, weight: Callable[[Tensor], Tensor] | None = None
) -> ExportedProgram:
    """It, or a copy whose graphs compute on `device` and whose tensors have been through `weight`."""
    return (
        exported if names_cuda(exported) == (device.type == "cuda") else moved_copy(exported, device, weight)
    )


def moved_copy(
    exported: ExportedProgram, device: torch.device, weight: Callable[[Tensor], Tensor] | None = None
) -> ExportedProgram:
    root = copied_graphs(exported.graph_module)
    for module in graph_modules(root).values():
        move_graph(module.graph, device)
        for node in (value for value in module.graph.nodes if "val" in value.meta):
            node.meta["val"] = map_tensors(lambda fake: fake.to(device), node.meta["val"])
        module.recompile()
    moved = with_graphs(exported, root, weight)
    if weight and exported.example_inputs:
        moved.example_inputs = map_tensors(weight, exported.example_inputs)
    return moved


def following_device(root: fx.GraphModule) -> fx.GraphModule:
    """Have each graph make its tensors where its weights are, or else its inputs, so that `to` moves it."""
    for module in graph_modules(root).values():
        graph = module.graph
        held = [node.target for node in graph.find_nodes(op="get_attr")]
        weights = [name for name in held if isinstance(operator.attrgetter(name)(module), Tensor)]
        inputs = graph.find_nodes(op="placeholder")
        for node in list(graph.nodes) if weights or inputs else ():
            if any(isinstance(value, torch.device) for value in (*node.args, *node.kwargs.values())):
                with graph.inserting_before(node):
                    leader = graph.get_attr(weights[0]) if weights else inputs[0]
                    _set_device(node, graph.call_function(getattr, (leader, "device")))
        reshape_for_view(graph)
        module.recompile()
    return root


def _set_device(node: fx.Node, device: fx.Node) -> None:
    node.args, node.kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs), lambda entry: device if isinstance(entry, torch.device) else entry
    )
