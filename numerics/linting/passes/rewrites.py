"""What a pass finds, and how it is put into a graph."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from numerics._support.errors import NumericsError
from numerics._support.torch_internals import OpOverload
from numerics._support.torch_internals.graph_edits import (
    copied_graphs,
    faking,
    graph_modules,
    substitute_reads,
    with_graphs,
)
from numerics.linting.passes.nodes import aten, dtype_of, module_of, users_of, value_of
from numerics.model.program.nodes import op_of
from numerics.policy.load import PolicyLike, load_policy
from numerics.policy.lookup import Policy
from numerics.policy.rules import Site

Graphs = TypeVar("Graphs", ExportedProgram, fx.GraphModule)
Emit = Callable[..., Any]
"""Calls an op: for real when a rewrite is checked, and by adding a node when it is applied."""
Step = Callable[[Emit, Callable[[Any], Any]], Any]
"""Gives one node's new value. Its second argument turns old nodes, however nested, into their new values."""
Key = tuple[str, str]

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")
_ASSERTIONS = (
    aten._assert_scalar.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


@dataclass(frozen=True, eq=False)
class Rewrite:
    """Another way to compute some connected nodes."""

    change: str
    node: fx.Node
    """The node that reports name."""
    steps: Mapping[fx.Node, Step]
    results: Sequence[fx.Node]
    """The nodes whose users get the new values. Any other goes once it has no users."""
    exact: bool = False
    """Whether it must give the very same values."""
    narrows_to: str | None = None

    @cached_property
    def nodes(self) -> list[fx.Node]:
        return sorted(self.steps)

    @cached_property
    def inputs(self) -> list[fx.Node]:
        return list(
            {
                source: None
                for node in self.nodes
                for source in node.all_input_nodes
                if source not in self.steps
            }
        )

    def evaluate(self, inputs: Mapping[fx.Node, Any]) -> list[Any]:
        values = dict(inputs)
        for node in self.nodes:
            values[node] = self.steps[node](
                operator.call, lambda old: fx.node.map_arg(old, values.__getitem__)
            )
        return [values[node] for node in self.results]


@dataclass(frozen=True)
class Context:
    """What a pass may ask about a graph."""

    program: ExportedProgram | fx.GraphModule
    policy: Policy
    backend: str | None = None
    memo: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def root(self) -> fx.GraphModule:
        return self.program.graph_module if isinstance(self.program, ExportedProgram) else self.program

    def site(self, node: fx.Node, dtype: str, op: str | None = None) -> Site:
        return Site(op or op_of(node), dtype, self.backend, module_of(node))

    def constant(self, node: fx.Node) -> Tensor | None:
        """The node's value, if it is a tensor that no `load_state_dict` can change."""
        owner, value = node.graph.owning_module, None
        if isinstance(self.program, ExportedProgram) and node.op == "placeholder" and owner is self.root:
            name = self.program.graph_signature.inputs_to_lifted_tensor_constants.get(node.name)
            value = self.program.constants.get(name or "")
        elif node.op == "get_attr" and owner is not None:
            name = str(node.target)
            is_state = name in dict(owner.named_parameters()) or name in dict(owner.named_buffers())
            if not is_state or all(user.target is aten.lift_fresh_copy.default for user in node.users):
                value = operator.attrgetter(name)(owner)
        return value if isinstance(value, Tensor) else None


Finder = Callable[[fx.Graph, Context], Iterator[Rewrite]]


def cast(emit: Emit, value: Any, dtype: torch.dtype) -> Any:
    """A floating or integer tensor in `dtype`. Anything else stays as it is."""
    return value if dtype_of(value) in (None, dtype) else emit(aten._to_copy.default, value, dtype=dtype)


def with_parts(node: fx.Node, step: Step) -> tuple[dict[fx.Node, Step], list[fx.Node]]:
    """The steps and results that replace one op, whether it has one result or several."""
    if not isinstance(value_of(node), list | tuple):
        return {node: step}, [node]
    parts = [user for user in node.users if user.target is operator.getitem]
    return {node: step, **{part: picking(part) for part in parts}}, parts


def picking(part: fx.Node) -> Step:
    return lambda emit, new: new(part.args[0])[part.args[1]]


def find(finder: Finder, context: Context) -> dict[Key, Rewrite]:
    """Every rewrite, under a key that holds for any copy of the program."""
    graphs = graph_modules(context.root)
    # Autocast chooses dtypes as it runs, and would undo the casts.
    autocast = tuple(
        f"{path}.{node.args[4].target}.".lstrip(".")
        for path, graph in graphs.items()
        for node in graph.graph.nodes
        if op_of(node) == "higher_order.wrap_with_autocast" and node.args[2]
    )
    return {
        (path, rewrite.node.name): rewrite
        for path, graph in graphs.items()
        if not f"{path}.".startswith(autocast)
        for rewrite in finder(graph.graph, context)
        if rewrite.results
    }


def rewritten(
    program: Graphs,
    finder: Finder,
    policy: PolicyLike,
    backend: str | None,
    only: Collection[Key] | None = None,
) -> Graphs:
    """A copy of `program` with the finder's rewrites made, or `only` some. It shares the weights."""
    if not isinstance(program, ExportedProgram | fx.GraphModule):
        raise NumericsError(
            f"a pass takes an exported program or a graph module, not a {type(program).__name__}. "
            "Call torch.export.export first."
        )
    if any(
        "val" not in node.meta for node in program.graph.nodes if node.op == "call_function" and node.users
    ):
        raise NumericsError('the graph\'s nodes have no meta["val"]. Make it with torch.export or make_fx.')
    if isinstance(program, ExportedProgram):
        copy: Any = with_graphs(program, copied_graphs(program.graph_module))
    else:
        copy = copied_graphs(program)
    context = Context(copy, load_policy(policy), backend)
    chosen = [value for key, value in find(finder, context).items() if only is None or key in only]
    with faking(context.root):
        _splice(context.root, chosen)
    if isinstance(copy, ExportedProgram):  # Again, for the signature to follow the new outputs.
        copy = with_graphs(copy, context.root)
    return copy


def _splice(root: fx.GraphModule, rewrites: Sequence[Rewrite]) -> None:
    moved: dict[fx.Node, Any] = {}
    added: list[fx.Node] = []
    for rewrite in rewrites:
        values: dict[fx.Node, Any] = {node: node for node in rewrite.inputs}
        for node in rewrite.nodes:
            emit = _Emitter(node, added)
            values[node] = rewrite.steps[node](emit, lambda old: fx.node.map_arg(old, values.__getitem__))  # noqa: B023
            if node in rewrite.results:
                moved[node] = _laid_out(emit, values[node], node)
    # Only now, since one rewrite's result may be another's input.
    for old, new in moved.items():
        while isinstance(new, fx.Node) and new in moved:
            new = moved[new]
        _replace(old, new)
    substitute_reads(root, [(value_of(old), value_of(moved[old])) for old in moved if dtype_of(old) is None])
    spare = {*added, *(node for rewrite in rewrites for node in rewrite.steps)}
    for module in graph_modules(root).values():
        _drop_settled_assertions(module.graph)
        for node in reversed(list(module.graph.nodes)):
            if node in spare and node.op == "call_function" and not users_of(node):
                for value in (*node.users, node):
                    module.graph.erase_node(value)
        module.recompile()


def _replace(old: fx.Node, new: Any) -> None:
    for user in list(old.users):
        user.args, user.kwargs = fx.node.map_arg(
            (user.args, user.kwargs), lambda node: new if node is old else node
        )


def _drop_settled_assertions(graph: fx.Graph) -> None:
    """Export checks each number that is read from a tensor. A constant needs no check as it runs."""
    for node in list(graph.nodes):
        if node.op != "call_function" or node.all_input_nodes or not node.args:
            continue
        if node.target in _ASSERTIONS and node.args[0] is not False:
            graph.erase_node(node)
        elif not isinstance(node.target, OpOverload) and isinstance(value_of(node), bool | int | float):
            _replace(node, value_of(node))
            graph.erase_node(node)


def _laid_out(emit: Emit, new: Any, old: fx.Node) -> Any:
    """A later `view` holds only for the strides that it was captured with."""
    ours, theirs = value_of(new), value_of(old)
    if not isinstance(theirs, Tensor) or all(
        statically_known_true(size == 1) or statically_known_true(first == second)
        for size, first, second in zip(theirs.shape, ours.stride(), theirs.stride(), strict=True)
    ):
        return new
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(theirs.dim())
    if not (layout and statically_known_true(theirs.stride(1) == 1)) or statically_known_true(
        theirs.stride(-1) == 1
    ):
        layout = torch.contiguous_format
    return emit(aten.clone.default, new, memory_format=layout)


@dataclass(frozen=True)
class _Emitter:
    """Adds nodes before `old`, with its source line and module, and with fake values of their own."""

    old: fx.Node
    added: list[fx.Node]

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), value_of)
        value = op(*fake_args, **fake_kwargs)
        if isinstance(value, int):
            return value
        with self.old.graph.inserting_before(self.old):
            node = self.old.graph.call_function(op, args, kwargs)
        node.meta.update({key: self.old.meta[key] for key in _INHERITED if key in self.old.meta}, val=value)
        self.added.append(node)
        if isinstance(value, list | tuple):
            return [self(operator.getitem, node, index) for index in range(len(value))]
        return node
