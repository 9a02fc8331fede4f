"""Intermediate tensors that a candidate saved, each held against the target's value that it stands for."""

import contextlib
import re
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError
from numerics._support.formats.rounding import roundoff
from numerics.comparison.reference import Reference
from numerics.diagnosis.locate.parting.arithmetic import sound_errors
from numerics.diagnosis.locate.parting.differences import DIVERGENCE
from numerics.diagnosis.locate.parting.index import ValueIndex, is_real
from numerics.diagnosis.locate.parting.layouts import distance, figures, usual_layouts
from numerics.diagnosis.locate.parting.relations import relation
from numerics.diagnosis.locate.parting.values import Store, Values
from numerics.diagnosis.locate.shadow import uncast
from numerics.diagnosis.locate.suspects import Suspect, upstream
from numerics.model.program.nodes import info
from numerics.model.program.program import Program

_RELATED = 0.5
"""A tensor that is further than this from every value is known only by its name."""
_CLOSEST = 12
_ROOM = 32
"""A kernel may err so many times more than one that rounds only its result."""


def first_wrong(
    saved: Mapping[str, Tensor], program: Program, reference: Reference, gate: float, memory: int
) -> tuple[Suspect, set[fx.Node]] | None:
    """The first op whose saved result errs far more than rounding does, and those since the right ones."""
    if len(saved) <= len(program.outputs):
        return None
    with Store(memory // 2) as store, torch.no_grad(), contextlib.suppress(OpError):
        values = Values(uncast(program, reference.source.original), reference.sample.tensors, store)
        index, right = ValueIndex(values), dict[fx.Node, str]()
        places = {name: found for name, tensor in saved.items() if (found := _place(name, tensor, index))}
        noise = sound_errors(values, {node for node, _ in places.values()}, program.dtype)
        for name, (node, true) in sorted(places.items(), key=lambda entry: entry[1][0]):
            limit = min(gate, _ROOM * max(noise[node], roundoff(program.dtype)))
            if (error := distance(saved[name], true)) <= limit:
                right[node] = name
                continue
            between = upstream([node], len(program.nodes)) - upstream(right, len(program.nodes)) | {node}
            last = f"{[*right.values()][-1]} before it is right" if right else "no earlier one was saved"
            text = f"the first saved tensor that is wrong is {name}, by {error:.3g} of its size, and {last}"
            text += f"; it {said[1]}" if (said := relation(saved[name], true, limit)) else ""
            return (
                (Suspect(node, DIVERGENCE, text, error), between)
                if right or node not in program.outputs
                else None
            )
    return None


def _place(name: str, tensor: Tensor, index: ValueIndex) -> tuple[fx.Node, Tensor] | None:
    """The closest of the values that its name may mean, or else of all, in the tensor's layout."""
    if not (tensor.is_floating_point() and tensor.numel()):
        return None
    values = index.values
    sized = (
        node for node, shape in values.shapes.items() if shape.numel() == tensor.numel() and is_real(node)
    )
    named = [node for node in sized if node.op == "call_function" and _may_mean(name, node)]
    guesses = (
        (distance(tensor, true := layout(values[node])), node, true)
        for node in named or index.closest(figures(tensor), _CLOSEST)
        if node.op == "call_function"
        for layout in usual_layouts(tensor.shape, values.shapes[node], ())
    )
    best = min(guesses, key=lambda guess: guess[:2], default=None)
    return best[1:] if best and (named or best[0] < _RELATED) else None


def _may_mean(name: str, node: fx.Node) -> bool:
    """Exporters name a value for its node, for its module, or as in `/block/fc/Gemm_output_0`."""
    *path, last = name.strip("/").split("/")
    if not path or not (op := re.match(r"[A-Za-z]+", last)):
        return name in (node.name, info(node).module) or name == f"{info(node).module}.output"
    modules = [
        part
        for part, following in zip(path, [*path[1:], ""], strict=True)
        if not following.startswith(f"{part}.")
    ]
    is_only_op = op[0].lower() in node.name or op[0] in ("Gemm", "MatMul")
    return ".".join(modules) == info(node).module and is_only_op
