"""Finding the nodes of an ONNX file that a runtime refuses, by giving it cuts of that file."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.halving import failing_items
from numerics.comparison.coverage.named_nodes import named_refusals, step_of
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import info, is_tensor, origin_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.runners.backends.survey import MEASURED, NoSurveyError, Survey, SurveyedOp
from numerics.runners.backends.tensorrt import TensorRT
from numerics.runners.runner import Runner
from numerics.runners.sessions.inner_steps import has_name
from numerics.runners.sessions.quantised_files import feeds_of

Groups = dict[str, list[fx.Node]]
"""Our ops for each of the file's nodes."""


def try_nodes(
    runner: Runner, program: Program, sample: Sample, failure: Callable[[Program, Sample], str | None]
) -> Survey:
    """`failure` says why the runtime does not take a piece."""
    from numerics.onnx.cut import traced_of

    computed = (node for node in program.nodes if node.op == "call_function")
    groups = {name: list(own) for name, own in itertools.groupby(computed, lambda n: origin_of(n).outer)}
    model, refusals = traced_of(program).model, dict[str, str]()
    if reason := failure(program, sample):
        refusals = named_refusals(runner, model, feeds_of(program, sample))
        # The cut of a file's only op is that file again.
        rest = {name: own for name, own in groups.items() if name not in refusals and len(groups) > 1}
        kinds, values = _kinds(program, sample, rest if refusals else groups)
        reasons: dict[str, str | None] = {}
        hidden = _widened(program, groups) if isinstance(runner.backend, TensorRT) else set()

        def work_together(names: Sequence[str]) -> bool:
            nodes = sorted(node for name in names for node in groups[name])
            outputs = [node for node in nodes if is_tensor(node) and has_name(node) and node not in hidden]
            reasons[names[0]] = failure(*program.piece(nodes, outputs, values)) if outputs else None
            return reasons[names[0]] is None

        for first in failing_items(list(kinds), work_together) if kinds else ():
            refusals |= dict.fromkeys(kinds[first], str(reasons[first]))
        if not refusals:
            raise NoSurveyError(f"it fails on this file for a reason that no single node explains: {reason}")
    # A node that computes only sizes is a constant of the program.
    folded = [step_of(model, name, reason) for name, reason in refusals.items() if name not in groups]
    return Survey([*folded, *_steps(groups, refusals)], MEASURED, runner.backend.trial, falls_back=False)


def _widened(program: Program, groups: Groups) -> set[fx.Node]:
    """The inner uint8 values that come from weights. TensorRT makes them int32, so a cut cannot end there."""
    found: set[fx.Node] = set()
    for own in groups.values():
        if any(read.op == "get_attr" and info(read).dtypes == (torch.uint8,) for read in _reads(own)):
            found |= {node for node in own if info(node).dtypes == (torch.uint8,)}
    return found.difference(program.outputs)


def _reads(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    return [source for node in nodes for source in node.all_input_nodes if source not in nodes]


def _kinds(
    program: Program, sample: Sample, groups: Groups
) -> tuple[dict[str, list[str]], dict[fx.Node, Any]]:
    """The nodes that a runtime cannot tell apart, under the first of them, and what those first ones read."""
    read = {node for own in groups.values() for node in _reads(own)}
    steps = Interpreter().steps(program, sample.tensors)
    values = {node: held[node] for node, held in steps if node in read}
    kinds: dict[str, list[str]] = {}
    for name, own in groups.items():
        given = [(node.op, info(node).dtypes, _shape(values[node])) for node in _reads(own)]
        options = [[value for value in node.args if isinstance(value, str | float | int)] for node in own]
        key = origin_of(own[0]).outer_type, [node.target for node in own], given, options
        kinds.setdefault(repr(key), []).append(name)
    return {names[0]: names for names in kinds.values()}, values


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _steps(groups: Groups, refusals: dict[str, str]) -> Iterator[SurveyedOp]:
    for name, own in groups.items():
        inputs = dict.fromkeys(origin_of(read).outer for read in _reads(own) if read.op == "call_function")
        yield SurveyedOp(name, origin_of(own[0]).outer_type, tuple(inputs), own[0].name, refusals.get(name))
