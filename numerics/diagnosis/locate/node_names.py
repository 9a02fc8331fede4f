"""A diagnosis in the terms of the user's ONNX file."""

from collections.abc import Iterable
from dataclasses import replace

from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.model.program.nodes import origin_of
from numerics.model.program.program import Program


def named_culprits(culprits: Iterable[Culprit], program: Program) -> tuple[Culprit, ...]:
    """Those that have a node's name already are left as they are."""
    origins = {node.name: origin_of(node) for node in program.nodes[:-1]} if program.file else {}
    pairs = ((culprit, None if culprit.op_type else origins.get(culprit.node)) for culprit in culprits)
    return tuple(
        replace(culprit, node=at.name, op_type=at.op_type) if at else culprit for culprit, at in pairs
    )


def with_node_names(diagnosis: Diagnosis, program: Program) -> Diagnosis:
    """One node may be several of our ops. Its first culprit stands for it, as does its last step."""
    if not program.file:
        return diagnosis
    origins = {node.name: origin_of(node) for node in program.nodes[:-1]}
    culprits: dict[str, Culprit] = {}
    for culprit in named_culprits(diagnosis.culprits, program):
        culprits.setdefault(culprit.node, culprit)
    steps = {origins[step.node].name: step for step in diagnosis.steps}
    named = tuple(replace(step, node=name) for name, step in steps.items())
    return replace(diagnosis, culprits=tuple(culprits.values()), steps=named)
