"""Checking a backward that the model spells out itself, by a directional difference in float64."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, fx

from numerics.model.capture.gradients import Gradients, cotangent, cotangent_label
from numerics.model.program.nodes import info
from numerics.model.program.outputs import ValueKind, is_gradient, kind_of, label_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.reference.spreads.spread import rms
from numerics.reference.truth import Truth, WideInterpreter
from numerics.reference.wide import widen

_STEP, _TOLERANCE = 1e-6, 1e-4
_DIRECTIONS = 8


def custom_backwards(program: Program) -> list[str]:
    """Autograd numbers the names of its own formulas."""
    steps = {info(node).backward or "" for node in program.ops()} - {"CheckpointFunctionBackward"}
    return sorted(name for name in steps if name.endswith("Backward"))


def wrong_derivative(program: Program, sample: Sample, truth: Truth, wanted: Gradients) -> str | None:
    """How the truth's gradients differ from the slope of its outputs along random directions, if they do."""
    leaves = program.leaves(sample)
    labelled = {(node.op == "placeholder", info(node).label): node for node in leaves}
    gradients = {
        labelled[key]: (name, expected.value)
        for name, expected in truth.outputs.items()
        if is_gradient(name)
        and (key := (kind_of(label_of(name)) is ValueKind.INPUT, label_of(label_of(name)))) in labelled
    }
    weighed = {
        name: widen(cotangent(wanted, place, truth.outputs[name].value))
        for place, name in enumerate(wanted.outputs)
        if (False, cotangent_label(place)) in labelled
    }

    def loss(moves: Mapping[fx.Node, Tensor], sign: int) -> float:
        moved = leaves | {node: widen(leaves[node]) + sign * move for node, move in moves.items()}
        weights = Weights(
            program.weights | {str(node.target): moved[node] for node in moves if node.op == "get_attr"}
        )
        values = WideInterpreter(program).run(
            replace(program, weights=weights), [moved[node] for node in program.placeholders]
        )
        outputs = dict(zip(program.output_names, values, strict=True))
        return sum(
            float((widen(outputs[name]) * weight.conj()).real.nansum()) for name, weight in weighed.items()
        )

    nodes, generator = list(gradients), torch.Generator().manual_seed(wanted.seed + 1)
    rounding = 2.0**-44 * sum(
        rms(truth.outputs[name].value) * rms(weight) * weight.numel() for name, weight in weighed.items()
    )
    for group in filter(None, (nodes[start::_DIRECTIONS] for start in range(_DIRECTIONS))):
        noise = {
            node: torch.randn(leaves[node].shape, generator=generator, dtype=torch.float64) for node in group
        }
        moves = {node: _STEP * (rms(widen(leaves[node])) or 1.0) * value for node, value in noise.items()}
        terms = torch.cat([(gradients[node][1].conj() * move).real.flatten() for node, move in moves.items()])
        seen, said = (loss(moves, 1) - loss(moves, -1)) / 2, float(terms.sum())
        if not abs(seen - said) <= _TOLERANCE * float(terms.norm()) + rounding:
            name, _ = gradients[group[0]]
            return f"the {name} gives a slope of {said / _STEP:.4g}, and the outputs {seen / _STEP:.4g}"
    return None
