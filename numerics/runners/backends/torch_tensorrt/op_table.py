"""Torch-TensorRT's lowering and support, estimated without it from a table of its ops."""

import functools
import json
from pathlib import Path

import torch
from torch import Tensor, fx

from numerics._support.errors import summarize
from numerics._support.tensors import results_of
from numerics._support.torch_internals import OpOverload, find_op
from numerics._support.torch_internals.decompositions import (
    all_composite_decompositions,
    registered_decompositions,
)
from numerics.model.program.nodes import is_work, op_of
from numerics.runners.backends.base import Job
from numerics.runners.backends.survey import ESTIMATED, NoSurveyError, Survey, steps_of
from numerics.runners.backends.torch_tensorrt.conditions import unmet_need, uses_first_result_only
from numerics.runners.backends.torch_tensorrt.device_export import exported_on

NO_CONVERTER = "no converter"
_TABLE = Path(__file__).with_name("ops.json")
_COMPLEX = "Torch-TensorRT rewrites complex arithmetic, and can fail at it, so expect other counts there"
_IDENTITIES = ("aten.alias.default", "aten.detach.default", "aten.lift_fresh_copy.default")
_INDEXED_POOLS = ("aten.max_pool2d_with_indices.default", "aten.max_pool3d_with_indices.default")


class OpTable:
    """The names that scripts/list_torch_tensorrt_ops.py read from the real package."""

    def __init__(self) -> None:
        lists = json.loads(_TABLE.read_text())
        self.version: str = lists["version"]
        self.converted, self.conditional = set(lists["converted"]), set(lists["conditional"])
        self.static_only, self.complex = set(lists["static_only"]), set(lists["complex"])
        self.decomposed, self.kept_whole = set(lists["decomposed"]), set(lists["kept_whole"])
        self.replaced = set(lists["replaced"])
        """Ops that its own code rewrites into convertible ones. Here each stays one op."""


table = functools.cache(OpTable)


def estimate(job: Job) -> Survey:
    version = table().version
    try:
        nodes = _computed(_lowered(job))
    except Exception as error:
        raise NoSurveyError(
            f"Torch-TensorRT's decompositions fail on this graph: {summarize(error)}"
        ) from error
    refusals: dict[fx.Node, str | None] = {}
    for node in nodes:
        refusals[node] = _refusal(node, refusals)
    notes = [_COMPLEX] if any(map(_is_complex, nodes)) else []
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        notes.append(f"torch {torch.__version__} takes another release of Torch-TensorRT, which may differ")
    method = f"an estimate for Torch-TensorRT {version}, from a table of its converters and decompositions"
    return Survey(steps_of(nodes, refusals.get), ESTIMATED, method, falls_back=True, notes=tuple(notes))


def _lowered(job: Job) -> fx.Graph:
    whole = table().kept_whole | table().replaced
    composites = {
        op: function for op, function in all_composite_decompositions().items() if str(op) not in whole
    }
    exported, _ = exported_on(job, torch.device("cpu"))
    graph = (
        exported.run_decompositions(registered_decompositions(table().decomposed) | composites).module().graph
    )
    for node in list(graph.nodes):
        if op_of(node) in _IDENTITIES:
            node.replace_all_uses_with(node.args[0])
        elif op_of(node) in _INDEXED_POOLS and uses_first_result_only(node):
            node.target = find_op(op_of(node).replace("_with_indices", ""))
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))  # Assertions go too.
    return graph


def _computed(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that are left once every constant is folded."""
    varying: set[fx.Node] = set()
    for node in graph.nodes:
        is_filled = op_of(node) == "aten.full_like.default" and not _is_dynamic(node)
        is_drawn = (
            isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags
        )
        reads_input = not is_filled and not varying.isdisjoint(node.all_input_nodes)
        if node.op == "placeholder" or reads_input or is_drawn or op_of(node).startswith("higher_order."):
            varying.add(node)
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in varying and not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


def _refusal(node: fx.Node, earlier: dict[fx.Node, str | None]) -> str | None:
    op, known = op_of(node), table()
    if not is_work(node):
        return None
    if any(map(_is_complex, (node, *node.all_input_nodes))):
        # Complex ops are rewritten on pairs of reals, unless PyTorch has made their operand.
        from_pytorch = any(_is_complex(source) and earlier.get(source) for source in node.all_input_nodes)
        return "complex tensors" if op not in known.complex or from_pytorch else None
    if op not in known.converted and op not in known.replaced:
        return NO_CONVERTER
    if op in known.static_only and any(map(_is_dynamic, (node, *node.all_input_nodes))):
        return "its converter needs shapes that do not depend on data"
    need = unmet_need(node) if op in known.conditional or op in known.replaced else None
    return need and f"its converter needs {need}"


def _is_complex(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_complex()


def _is_dynamic(node: fx.Node) -> bool:
    values = results_of(node.meta.get("val"))
    sizes = (size for value in values for size in (value.shape if isinstance(value, Tensor) else [value]))
    return any(isinstance(size, torch.SymInt) for size in sizes)
