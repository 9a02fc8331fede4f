"""From an exported program to a pure graph with flat inputs and outputs."""

import operator
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from numerics._support.tensors import results_of, tensors_in
from numerics._support.torch_internals import (
    OpOverload,
    is_mutating,
    may_alias,
    named_arguments,
    out_of_place,
)
from numerics.model.program.locations import module_stack, source_line
from numerics.model.program.nodes import INFO, NodeInfo, is_op, op_of, placed
from numerics.model.program.outputs import ValueKind, output_name
from numerics.model.program.program import Program
from numerics.model.program.weights import Weights
from numerics.policy.ops import family

_MUTATIONS = {
    "BUFFER_MUTATION": ValueKind.BUFFER,
    "PARAMETER_MUTATION": ValueKind.PARAMETER,
    "USER_INPUT_MUTATION": ValueKind.INPUT,
}
_WRAPPERS = {"higher_order.wrap_with_set_grad_enabled": 1, "higher_order.wrap_with_autocast": 4}
"""Ops that only hold a region of the graph, with the position of that region among their arguments."""
_CHECKS = ("aten._assert", "aten.sym_constrain_range")
_RESERVED = frozenset({*dir(fx.GraphModule), "meta", "training"})


def flatten(
    exported: ExportedProgram,
    inputs: Sequence[Any],
    input_names: Sequence[str] | None,
    output_names: Sequence[str],
    module_names: Mapping[str, str] | None,
) -> Program:
    """`module_names` maps the exported module paths to the user's, where they differ."""
    if _needs_functionalizing(exported.graph_module):
        # instance_norm updates its running statistics, and only its parts say so.
        op = torch.ops.aten.instance_norm.default
        hidden = exported.graph.find_nodes(op="call_function", target=op)
        table = {op: torch.export.default_decompositions()[op]} if hidden else {}
        exported = exported.run_decompositions(table)
    builder = _Builder(module_names)
    specs, state = exported.graph_signature.input_specs, {**exported.constants, **exported.state_dict}
    placeholders = [node for node in exported.graph.nodes if node.op == "placeholder"]
    users = [
        node for node, spec in zip(placeholders, specs, strict=True) if spec.kind == InputKind.USER_INPUT
    ]
    labels = dict(
        zip((node.name for node in users), input_names or [node.name for node in users], strict=True)
    )

    bound: dict[fx.Node, Any] = {}
    for node, value in zip(users, inputs, strict=True):
        bound[node] = builder.placeholder(node, labels[node.name]) if isinstance(value, Tensor) else value
    for node, spec in zip(placeholders, specs, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            name = str(spec.target)
            labels[name] = builder.label(name)
            bound[node] = builder.attribute(node, labels[name], _weight(state[name], spec.kind))

    returned = builder.copy(exported.graph_module, [bound[node] for node in placeholders])
    names = iter(output_names)
    outputs, mutated = {}, {}
    for value, spec in zip(returned, exported.graph_signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs[next(names)] = value
        elif spec.kind.name in _MUTATIONS:
            mutated[output_name(_MUTATIONS[spec.kind.name], labels[str(spec.target)])] = value
    tensors = {name: node for name, node in (outputs | mutated).items() if isinstance(node, fx.Node)}
    program = builder.finish(tuple(tensors.values()))
    return replace(program, output_names=tuple(tensors))


def _weight(value: Tensor, kind: InputKind) -> Tensor:
    plain = value.detach().cpu()
    return nn.Parameter(plain, requires_grad=False) if kind == InputKind.PARAMETER else plain


def _needs_functionalizing(module: fx.GraphModule) -> bool:
    """Whether the graph has an effect that only a second, slow trace can make explicit."""
    for graph in (other.graph for other in module.modules() if isinstance(other, fx.GraphModule)):
        for node in filter(is_op, graph.nodes):
            op = op_of(node)
            if is_mutating(node.target) and not _writes_to_scratch(node):
                return True
            if isinstance(node.target, OpOverload) and family(op) in ("batch_norm", "instance_norm"):
                given = named_arguments(node.target, node.args, node.kwargs)
                if given.get("running_mean") is not None and given.get(
                    "training", given.get("use_input_stats")
                ):
                    return True
    return False


def _writes_to_scratch(node: fx.Node) -> bool:
    """Whether an in-place op changes a tensor that nothing else sees, so that its plain form will do."""
    assert isinstance(node.target, OpOverload)
    written = node.args[0] if node.args else None
    if out_of_place(node.target) is None or not isinstance(written, fx.Node) or not is_op(written):
        return False
    if op_of(node) == "aten.detach_.default":
        return True
    fresh = _writes_to_scratch(written) if is_mutating(written.target) else not may_alias(written.target)
    dtypes = {dtype for source in node.all_input_nodes for dtype in _dtypes(source)}
    return fresh and len(written.users) == 1 and len(dtypes) == 1 and family(op_of(node)) != "copy"


def _dtypes(node: fx.Node) -> tuple[torch.dtype | None, ...]:
    return tuple(
        result.dtype if isinstance(result, Tensor) else None for result in results_of(node.meta.get("val"))
    )


def _size(node: fx.Node) -> int:
    sizes = (tensor.numel() * tensor.element_size() for tensor in tensors_in(node.meta.get("val")))
    return sum(size for size in sizes if isinstance(size, int))


class _Builder:
    def __init__(self, module_names: Mapping[str, str] | None) -> None:
        self.graph = fx.Graph()
        self.weights = Weights()
        self.module_names = module_names
        self.counts: Counter[tuple[str, str]] = Counter()

    def label(self, name: str) -> str:
        """A weight's name in the user's model."""
        owner, _, leaf = name.rpartition(".")
        return f"{(self.module_names or {}).get(owner, owner)}.{leaf}".removeprefix(".")

    def placeholder(self, old: fx.Node, label: str) -> fx.Node:
        node = self.graph.placeholder(re.sub(r"\W+", "_", label).strip("_"))
        node.target = node.name
        node.meta[INFO] = NodeInfo(_dtypes(old), label=label)
        return node

    def attribute(self, old: fx.Node, label: str, value: Any) -> fx.Node:
        name = label
        # A name may not hide an attribute of the graph module, and generated code must be able to spell it.
        if not all(re.fullmatch(r"\w+", part) and part not in _RESERVED for part in label.split(".")):
            name = "_" + re.sub(r"\W", "_", label)
        while name in self.weights:
            name += "_"
        self.weights[name] = value
        node = self.graph.create_node("get_attr", name, name=old.name)
        node.meta[INFO] = NodeInfo(_dtypes(old), module=label.rpartition(".")[0], label=label)
        return node

    def copy(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """Add the nodes of `module`, called on `arguments`, and give its result."""
        feed = iter(arguments)
        values: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            op = op_of(node)
            if node.op == "placeholder":
                values[node] = next(feed)
            elif node.op == "get_attr":
                values[node] = self._held(node, operator.attrgetter(node.target)(module))
            elif node.op == "output":
                return args[0]
            elif op in _WRAPPERS:
                region, *operands = args[_WRAPPERS[op] :]
                values[node] = self.copy(region, operands)
            elif node.target is operator.getitem and not isinstance(args[0], fx.Node):
                values[node] = args[0][args[1]]
            elif node.op == "call_function" and op != "aten._assert_tensor_metadata.default":
                values[node] = self._call(node, args, kwargs)

    def _held(self, node: fx.Node, value: Any) -> Any:
        if not isinstance(value, fx.GraphModule):
            return self.attribute(node, str(node.target), value)
        if all(op_of(user) in _WRAPPERS for user in node.users):
            return value
        body = _Builder(self.module_names)
        arguments = [
            body.placeholder(item, item.name) for item in value.graph.nodes if item.op == "placeholder"
        ]
        return self.attribute(node, str(node.target), body.finish(body.copy(value, arguments)))

    def _call(self, old: fx.Node, args: Any, kwargs: Any) -> fx.Node:
        target: Any = old.target
        if is_mutating(target):
            target = out_of_place(target) or target
        args, kwargs = placed(target, args, kwargs, torch.device("cpu"))
        node = self.graph.create_node("call_function", target, args, kwargs, name=old.name)
        stack = module_stack(old, self.module_names)
        module = next((path for path, _ in reversed(stack.values())), "")
        several = isinstance(old.meta.get("val"), list | tuple)
        key = module, ".".join(op_of(node).split(".")[:2])
        details = NodeInfo(_dtypes(old), several, module, self.counts[key], *source_line(old), _size(old))
        node.meta.update(
            {INFO: details, "nn_module_stack": stack, "stack_trace": old.meta.get("stack_trace")}
        )
        self.counts[key] += 1
        return node

    def finish(self, outputs: Any) -> Program:
        self.graph.output(outputs)
        self.graph.eliminate_dead_code(
            lambda node: node.op in ("placeholder", "output") or op_of(node).startswith(_CHECKS)
        )
        return Program(self.graph, self.weights.read_by(self.graph), (), "float32", torch.get_default_dtype())
