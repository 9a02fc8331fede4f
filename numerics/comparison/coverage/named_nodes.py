"""The nodes of an ONNX file that TensorRT's parser names when it is given the whole of it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from numerics.model.runs import Stopped
from numerics.runners.backends.onnx_export import file_job
from numerics.runners.backends.survey import MEASURED, NoSurveyError, Survey, SurveyedOp
from numerics.runners.backends.tensorrt import TensorRT
from numerics.runners.runner import Runner


def named_refusals(runner: Runner, model: Any, feeds: Mapping[str, Tensor]) -> dict[str, str]:
    """The reason for each node of the main graph. It needs no run, and sees the file's open shapes."""
    if not isinstance(runner.backend, TensorRT):
        return {}
    if isinstance(named := runner.ask(runner.backend.refused_nodes, file_job(model, feeds)), Stopped):
        raise NoSurveyError(named.reason)
    found: dict[str, str] = {}
    for node in model.ir.graph:
        bodies = (held.value for held in node.attributes.values() if held.type.name == "GRAPH")
        for inner in (*(inner for body in bodies for inner in body.all_nodes()), node):
            if inner.name in named:
                place = "" if inner is node else f"{inner.op_type} node {inner.name} inside it: "
                found.setdefault(node.name, place + named[inner.name])
    return found


def step_of(model: Any, name: str, refusal: str | None) -> SurveyedOp:
    """A node of the file that has no op in a program."""
    node = model.nodes[name]
    inputs = tuple(source.name for source in node.predecessors())
    return SurveyedOp(name, node.op_type, inputs, None, refusal, place=model.info_of(node))


def survey_unrun(runner: Runner, model: Any, feeds: Mapping[str, Tensor], cause: str) -> Survey:
    """For a file that cannot be run here, and so cannot be cut into parts, as one with a plugin's op."""
    backend, notes = runner.backend, tuple[str, ...]()
    if not isinstance(backend, TensorRT) or backend.unavailable():
        raise NoSurveyError(cause)
    if refusals := named_refusals(runner, model, feeds):
        notes = (f"there may be more once these are gone. Only the whole file was tried, since {cause}",)
    elif isinstance(outcome := runner.ask(backend.check, file_job(model, feeds)), Stopped):
        raise NoSurveyError(outcome.reason)
    nodes = (node for node in model.ir.graph if node.op_type != "Constant" or node.name in refusals)
    steps = [step_of(model, node.name, refusals.get(node.name)) for node in nodes]
    method = f"by giving the file to the ONNX parser and the builder of {backend.product}"
    return Survey(steps, MEASURED, method, falls_back=False, notes=notes)
