"""What a rule is given: a graph, how its nodes hang together, and what the policy says of each."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from numerics._support.formats.floats import FLOATS, HALVES
from numerics.linting.destinations import Destination
from numerics.linting.propagation import span_from_inputs
from numerics.linting.view import KEEPS_VALUES, MOVES_VALUES, Graph, Node
from numerics.policy.catalog.onnx_exporter import WIDENED
from numerics.policy.load import load_policy
from numerics.policy.lookup import Policy
from numerics.policy.ops import family, op_class
from numerics.policy.rules import Decision, Site

_REACH = 64
"""How many casts and views a search from one node may cross. This keeps the time linear in the graph."""
_EAGER_READERS = ("exported", "torchscript")
_KERNELS = {
    **dict.fromkeys(("matmul", "lstm", "gru", "rnn_relu", "rnn_tanh"), "aten.addmm.default"),
    "pooling": "aten.avg_pool2d.default",
    "instance_norm": "aten.batch_norm.default",
    "cross_entropy_loss": "aten.log_softmax.int",
}
"""By family or by class."""


@dataclass(frozen=True)
class Hit:
    """What a rule yields."""

    node: Node
    message: str
    remedy: str
    mild: bool = False
    """A warning, where the rule's own severity is higher."""
    by_device: bool = False
    """Whether the graph is sound, and the way that the device runs it is not."""
    related: tuple[Node, ...] = ()
    """Other nodes of the same fault, at which a lowering may show it."""


def each_op_once(hits: Iterable[Hit]) -> Iterator[Hit]:
    """The first hit of each op, which counts the others."""
    found: dict[str, list[Hit]] = {}
    for hit in hits:
        found.setdefault(hit.node.op, []).append(hit)
    for first, *others in found.values():
        more = f" There are {len(others) + 1:,} such nodes." if others else ""
        yield replace(first, message=first.message + more, related=tuple(other.node for other in others))


class Scope:
    """One graph under one policy, with the questions that rules ask of it."""

    def __init__(
        self, graph: Graph, policy: Policy, destination: Destination, model: "Scope | None" = None
    ) -> None:
        """Where `graph` is a lowering, `model` is what it was lowered from."""
        self.graph, self.nodes, self.model = graph, graph.nodes, model
        self.policy, self.destination = policy, destination
        self.users: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        self._class_of = functools.cache(policy.class_of)
        self._roots: dict[Node, Node] = {}
        self._kinds: dict[str, list[Node]] = {}
        for node in graph.nodes:
            if node.inputs:
                node.span = node.span or span_from_inputs(node)
                for other in dict.fromkeys(node.inputs):
                    self.users[other].append(node)
                if node.kind in KEEPS_VALUES:
                    self._roots[node] = self.root(node.inputs[0])
            self._kinds.setdefault(node.kind, []).append(node)

    def of_kind(self, *kinds: str) -> list[Node]:
        return [node for kind in kinds for node in self._kinds.get(kind, ())]

    def root(self, node: Node) -> Node:
        """The node whose values this one only casts or reshapes."""
        return self._roots.get(node, node)

    def uses(self, node: Node) -> Iterator[tuple[Node, Node]]:
        """Each op that computes with the node's values, with the operand that they arrive as."""
        pending = [node]
        for operand in pending:
            for user in self.users[operand]:
                if user.kind not in MOVES_VALUES:
                    yield user, operand
                elif len(pending) < _REACH:
                    pending.append(user)

    def class_of(self, node: Node) -> str | None:
        return self._class_of(node.aten) if node.aten else None

    def required(self, key: str, node: Node, dtype: str, role: str = "require") -> Decision[Any]:
        """The policy's setting for data of `dtype`. The model's op counts before what it was lowered to."""
        for op in filter(None, (node.place.source_op, node.aten or node.op)):
            if (decision := self.policy.setting(role, key, self._site(node, op, dtype))).origin:
                break
        return decision

    def modelled(self, key: str, node: Node, dtype: str) -> Decision[Any]:
        """What the device does at the node, or may choose to do."""
        device = self._device(node) if node.aten and dtype in FLOATS else None
        if device is None:
            return Decision(None)
        if dtype in HALVES and family(node.aten) in WIDENED and self._is_exported_for(device):
            dtype = "float32"
        conditions = self.destination.choices | node.options.get("traits", frozenset())
        # A device's policy names kernels, which a composite op such as linear only calls.
        kernel = _KERNELS.get(family(node.aten)) or _KERNELS.get(self.class_of(node) or "")
        for op in filter(None, (node.aten, kernel if key == "accumulate" else None)):
            site = replace(self._site(node, op, dtype), conditions=conditions)
            if (decision := device.setting("model", key, site)).origin:
                break
        return decision

    def _is_exported_for(self, device: Policy) -> bool:
        """Whether torch's ONNX exporter still stands between the graph and the device."""
        is_direct = self.destination.facts.exports and self.destination.facts.lowering != "onnx"
        return device.is_given_onnx and self.graph.reader == "exported" and not is_direct

    def _device(self, node: Node) -> Policy | None:
        """With no backend, a model runs on the CPU. Compilers scatter into the tensor, as that does."""
        is_eager = self.destination.backend is None and self.graph.reader in _EAGER_READERS
        if self.destination.device is None and (is_eager or op_class(node.aten) == "scatter"):
            return self._cpu
        return self.destination.device

    @functools.cached_property
    def _cpu(self) -> Policy:
        return load_policy("pytorch-cpu")

    def _site(self, node: Node, op: str, dtype: str) -> Site:
        return Site(op, dtype, self.destination.backend, node.place.module, node.place.occurrence)
