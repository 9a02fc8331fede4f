"""A diagnosis in the terms of the user's ONNX file."""

from collections.abc import Iterable
from dataclasses import replace

from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.model.program.nodes import origin_of
from numerics.model.program.program import Program


def named_culprits(culprits: Iterable[Culprit], program: Program) -> tuple[Culprit, ...]:
    """Those that have a node's name already are left as they are."""
    origins = {node.name: origin_of(node) for node in program.nodes[:-1]} if program.file else {}
    pairs = ((each, None if each.op_type else origins.get(each.node)) for each in culprits)
    return tuple(replace(each, node=at.name, op_type=at.op_type) if at else each for each, at in pairs)


def with_node_names(diagnosis: Diagnosis, program: Program) -> Diagnosis:
    """One node may be several of our ops. Its first culprit stands for it, as does its last step."""
    if not program.file:
        return diagnosis
    origins = {node.name: origin_of(node) for node in program.nodes[:-1]}
    culprits: dict[str, Culprit] = {}
    for each in named_culprits(diagnosis.culprits, program):
        culprits.setdefault(each.node, each)
    steps = {origins[each.node].name: each for each in diagnosis.steps}
    named = tuple(replace(each, node=name) for name, each in steps.items())
    return replace(diagnosis, culprits=tuple(culprits.values()), steps=named)
