"""Keeping single ops in another dtype, by explicit casts in the graph."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import FLOATS, FORMATS, is_wider, name_of
from numerics._support.torch_internals import named_arguments, with_arguments
from numerics.model.capture.trace import READ
from numerics.model.program.nodes import INFO, float_dtypes, info, is_op, op_of, reshape_for_view
from numerics.model.program.program import Program
from numerics.model.program.weights import Weights
from numerics.policy.ops import family, op_class


def is_cast(node: fx.Node) -> bool:
    return is_op(node) and family(op_of(node)) == "to"


def only_carries(node: fx.Node) -> bool:
    """Whether the node hands values on unchanged, so that it can carry any dtype."""
    if node.target is operator.getitem:
        return True
    moves = is_op(node) and op_class(op_of(node)) in ("movement", "cast", "random")
    return moves and op_of(node) != "aten.view.dtype"


def keep_ops(program: Program, kept: Mapping[fx.Node, str], original: Program) -> Program:
    """`program` with each node in `kept` computed in the dtype given for it.

    A kept op reads the weights of `original`, and gets values from other kept ops unrounded, through
    any views and casts between them. Every other op still sees the dtypes that it was captured with.
    """
    return _Rewriter(program, kept, original).rewritten() if kept else program


def uncast_weight(name: str, program: Program, original: Program) -> Tensor | None:
    """The weight as it was before the cast, if the cast changed it."""
    cast, whole = program.weights[name], original.weights.get(name)
    if not (isinstance(cast, Tensor) and isinstance(whole, Tensor)) or whole.shape != cast.shape:
        return None
    # Constants are numbered as they are met, so one name may mean two things in two captures.
    if whole.dtype == cast.dtype or ("lifted_tensor" in name and not torch.equal(whole.to(cast.dtype), cast)):
        return None
    return whole


def _is_float(node: fx.Node) -> bool:
    return any(name_of(dtype) in FLOATS for dtype in info(node).dtypes)


class _Rewriter:
    def __init__(self, program: Program, kept: Mapping[fx.Node, str], original: Program) -> None:
        self.program, self.kept, self.original = program, kept, original
        self.graph = fx.Graph()
        self.weights = Weights(program.weights)
        self.plain: dict[fx.Node, fx.Node] = {}
        """Each node's value in the dtype that it was captured with."""
        self.best: dict[fx.Node, fx.Node] = {}
        """A less rounded value, where there is one."""
        self.from_kept: set[fx.Node] = set()
        self.casts: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
        self.widest = getattr(torch, max(kept.values(), key=lambda name: FORMATS[name].precision))
        # A cast that narrows the uncast model too is one that its author meant.
        self.meant = {
            (info(node).file, info(node).line)
            for node in original.nodes
            if is_cast(node) and any(is_wider(original.dtype, name) for name in float_dtypes(node))
        }

    def rewritten(self) -> Program:
        for node in self.program.nodes[:-1]:
            if node in self.kept and not is_cast(node):
                self._keep(node)
            else:
                self._pass(node)
        self.graph.output(tuple(map(self._output, self.program.outputs)))
        self.graph.eliminate_dead_code(
            lambda node: (
                node.op in ("placeholder", "output") or "._assert" in op_of(node) or READ in node.meta
            )
        )
        reshape_for_view(self.graph)
        return replace(self.program, graph=self.graph, weights=self.weights.read_by(self.graph))

    def _output(self, node: fx.Node) -> fx.Node:
        """Under autocast the model's code fixes no dtype for a result, so that of a kept op stays wide."""
        is_wide = self.program.stored_dtype and node in self.from_kept and node not in self.plain
        return self.best[node] if is_wide else self._plain(node)

    def _keep(self, node: fx.Node) -> None:
        self.best[node] = self._copy_as(node, getattr(torch, self.kept[node]))
        self.from_kept.add(node)
        if not _is_float(node):
            self.plain[node] = self.best.pop(node)

    def _pass(self, node: fx.Node) -> None:
        inputs = node.all_input_nodes
        if node.target is operator.getitem and inputs[0] not in self.plain:
            self.best[node] = self._copy_as(node, getattr(torch, self.kept[inputs[0]]))
            self.from_kept.add(node)
            return
        fed = node in self.kept or any(other in self.from_kept for other in inputs)
        floats = float_dtypes(node)
        meant = is_cast(node) and (info(node).file, info(node).line) in self.meant
        if fed and not meant and floats and not is_wider(name_of(self.widest), floats[0]) and is_op(node):
            # It computes wide already, so its inputs need not be narrowed on the way.
            self.plain[node] = self._copy_as(node, getattr(torch, floats[0]))
        else:
            self.plain[node] = self.graph.node_copy(node, self._plain)
        if node.op == "get_attr":
            self._original_weight(node)
        elif (
            floats
            and only_carries(node)
            and not meant
            and (is_cast(node) or any(n in self.best for n in inputs))
        ):
            self.best[node] = self._copy_as(node, self.widest)
        if fed and node in self.best:
            self.from_kept.add(node)

    def _original_weight(self, node: fx.Node) -> None:
        name = str(node.target)
        if (whole := uncast_weight(name, self.program, self.original)) is not None:
            self.weights[f"{name}_uncast"] = whole
            self.best[node] = self.graph.get_attr(f"{name}_uncast")
            self.best[node].meta[INFO] = replace(info(node), dtypes=(whole.dtype,))

    def _plain(self, node: fx.Node) -> fx.Node:
        if node not in self.plain:
            self.plain[node] = self._cast(self.best[node], info(node).dtypes[0])
        return self.plain[node]

    def _at(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        value = self.best.get(node) or self.plain[node]
        return self._cast(value, dtype) if _is_float(node) and not info(node).several else value

    def _cast(self, value: fx.Node, dtype: Any) -> fx.Node:
        if info(value).dtypes == (dtype,):
            return value
        if (value, dtype) not in self.casts:
            cast = self.graph.call_function(torch.ops.aten._to_copy.default, (value,), {"dtype": dtype})
            cast.meta.update(
                value.meta,
                **{INFO: replace(info(value), dtypes=(dtype,), occurrence=-1, label=None, eager=False)},
            )
            self.casts[value, dtype] = cast
        return self.casts[value, dtype]

    def _copy_as(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        """The node computed in `dtype`, from the least rounded inputs that there are."""
        if is_cast(node):
            source = node.all_input_nodes[0]
            return self._cast(self.best.get(source) or self.plain[source], dtype)
        new = self.graph.node_copy(node, lambda other: self._at(other, dtype))
        new.args, new.kwargs = fx.node.map_aggregate(
            (new.args, new.kwargs),
            lambda entry: dtype if isinstance(entry, torch.dtype) and name_of(entry) in FLOATS else entry,
        )
        dtypes = tuple(dtype if name_of(kind) in FLOATS else kind for kind in info(node).dtypes)
        new.meta[INFO] = replace(info(node), dtypes=dtypes)
        if is_op(node) and _is_float(node) and not any(map(_is_float, node.all_input_nodes)):
            return self._made_in(new, dtype)
        return new

    def _made_in(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        """A node with no floating input has its dtype from an argument, or else from torch's default."""
        op: Any = node.target
        if "dtype" in named_arguments(op, node.args, node.kwargs):
            node.args, node.kwargs = with_arguments(op, node.args, node.kwargs, dtype=dtype)  # type: ignore[assignment]
            return node
        node.meta[INFO] = replace(info(node), dtypes=(self.program.default_dtype,))
        return self._cast(node, dtype)
