"""Running the rules on a graph, and saying who brought each finding in."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from numerics.linting.destinations import destinations
from numerics.linting.records import DEVICE, ERROR, MODEL, WARNING, Finding
from numerics.linting.registry import all_rules
from numerics.linting.scope import Hit, Scope
from numerics.linting.view import Node
from numerics.policy.lookup import Policy
from numerics.policy.suppressions import Suppression


@dataclass(frozen=True)
class Found:
    """A finding, with what it takes to tell it from others."""

    finding: Finding
    reference: str
    """The weight that it is about, if any."""
    nodes: frozenset[str]
    """The nodes of the model that it involves."""
    ordinal: int
    """Its node's place in the graph. ONNX nodes need not have names of their own."""


def run_rules(scope: Scope, target: str, author: str | None) -> list[Found]:
    found: dict[object, Found] = {}
    order = {node: index for index, node in enumerate(scope.nodes)}
    for name, rule in all_rules().items():
        severity = scope.policy.severity(name)
        for hit in rule.check(scope) if severity.value != "off" else ():
            node = _anchor(scope, hit)
            place = node.place
            finding = Finding(
                name,
                node.op,
                hit.message,
                WARNING if hit.mild and not severity.origin and severity.value == ERROR else severity.value,
                hit.remedy,
                target,
                scope.destination.backend,
                DEVICE if hit.by_device else author,
                place.source_op,
                hit.node.dtype,
                place.module,
                node.name,
                place.file,
                place.line,
            )
            involved = (other.place.source_node or other.name for other in (node, hit.node, *hit.related))
            # One op of the model may be lowered to several that share its fault.
            key = name, place.source_node or node, hit.node.label or (place.source_node or hit.message)
            if key not in found or (found[key].finding.severity, finding.severity) == (WARNING, ERROR):
                found[key] = Found(
                    finding, hit.node.label or "", frozenset(filter(None, involved)), order.get(node, -1)
                )
    return list(found.values())


def _anchor(scope: Scope, hit: Hit) -> Node:
    """A constant has no place in the source, so it is reported at the op that reads it."""
    node = hit.node
    if node.inputs or node.kind not in ("constant", "input") or hit.node.unknown:
        return node
    return next((user for user, _ in scope.uses(node)), None) or next(iter(scope.users[node]), node)


def brought_in(lowering: list[Found], model: list[Found]) -> list[Found]:
    """The findings of a lowering that the model does not have, or has more mildly."""
    known = {
        (other.finding.rule, mark, severity)
        for other in model
        for mark in (*other.nodes, other.reference or None)
        if mark
        for severity in {other.finding.severity, WARNING}
    }
    counts = Counter(other.finding.rule for other in model)
    new = []
    for found in lowering:
        finding = found.finding
        if not any(
            (finding.rule, mark, finding.severity) in known for mark in (*found.nodes, found.reference)
        ):
            # Where the lowering lost the node's origin, it may well be the model's finding again.
            is_unclear = finding.source_op is None and finding.module is None and counts[finding.rule]
            new.append(replace(found, finding=replace(finding, introduced_by=None)) if is_unclear else found)
    return new


def suppressions_of(finding: Finding, policy: Policy) -> list[Suppression]:
    files = finding.file, finding.target, finding.target.rpartition(":")[0]
    return [
        suppression
        for op in filter(None, (finding.op, finding.source_op))
        for suppression in policy.suppressing(
            finding.rule, op=op, module=finding.module, files=files, backend=finding.backend
        )
    ]


def lint_program(program: Any, policy: Policy, backend: str | None = None) -> list[Finding]:
    """The unsuppressed findings in an exported program or a graph module. Nothing is lowered."""
    from torch.export import ExportedProgram

    from numerics.linting.readers.exported import read_exported, read_module

    graph = read_exported(program) if isinstance(program, ExportedProgram) else read_module(program)
    found = run_rules(Scope(graph, policy, destinations(backend, policy)[0]), "", MODEL)
    return [other.finding for other in found if not suppressions_of(other.finding, policy)]
