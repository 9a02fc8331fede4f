"""Whether one of torch's decompositions turns a refused op into ops that the backend takes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.logs import LOG
from numerics._support.tensors import results_of
from numerics._support.torch_internals import find_op
from numerics._support.torch_internals.decompositions import trace_decomposed
from numerics.model.capture.capture import capture
from numerics.model.program.nodes import op_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.policy.ops import family
from numerics.runners.backends.survey import Blank, BlankCall, Survey, SurveyedOp


def decomposition_of(
    steps: Iterable[SurveyedOp], survey: Callable[[Program, Sample], Survey]
) -> tuple[str, ...] | None:
    """The ops that the steps, all of one op, decompose into, if the backend takes every one of them."""
    examples: dict[str, tuple[str, BlankCall]] = {}
    for step in steps:
        if step.call is None or step.by_policy:
            return None
        examples.setdefault(_kind(step.call), (step.op, step.call))
    parts: dict[str, None] = {}
    for op, target in examples.values():
        try:
            found = _decompose(op, target, survey)
        except Exception as error:  # Decompositions have limits of their own, and raise anything at them.
            LOG.debug("decomposing %s failed: %r", op, error)
            return None
        if found is None:
            return None
        parts |= dict.fromkeys(found)
    return tuple(parts)


def _kind(target: BlankCall) -> str:
    """Calls that differ only in their sizes are taken to decompose alike."""

    def coarse(value: Any) -> Any:
        return (len(value.shape), value.dtype) if isinstance(value, Blank) else type(value) is int or value

    return repr(fx.node.map_aggregate((target.args, target.kwargs), coarse))


def _decompose(op: str, target: BlankCall, survey: Callable[[Program, Sample], Survey]) -> list[str] | None:
    """Decompose the op, and in turn each of its parts that is refused, until none is or one cannot be."""
    blanks: list[Any] = []
    fx.node.map_aggregate((target.args, target.kwargs), blanks.append)
    inputs = tuple(_filled(blank) for blank in blanks if isinstance(blank, Blank))

    def run(*tensors: Tensor) -> list[Tensor]:
        feed = iter(tensors)
        args, kwargs = fx.node.map_aggregate(
            (target.args, target.kwargs),
            lambda entry: next(feed) if isinstance(entry, Blank) else entry,
        )
        return [result for result in results_of(find_op(op)(*args, **kwargs)) if isinstance(result, Tensor)]

    opened = {op}
    while True:
        module = trace_decomposed(run, inputs, opened)
        parts = [op_of(node) for node in module.graph.nodes if "." in op_of(node)]
        names = {family(name) for name in opened}
        # `prims.lgamma` is no decomposition of `aten.lgamma`, nor `native_layer_norm` of `layer_norm`.
        refused = {part for part in parts if family(part.replace("prims.", "aten.")) in names}
        if not refused and parts:
            steps = survey(capture(Target(module, Sample(inputs))), Sample(inputs)).steps
            refused = {step.op for step in steps if step.refusal}
        if not refused:
            return parts
        if refused <= opened:
            return None
        opened |= refused


def _filled(blank: Blank) -> Tensor:
    """Values that most ops accept: zero is an index of any tensor."""
    is_number = blank.dtype.is_floating_point or blank.dtype.is_complex
    return torch.full(blank.shape, 0.5 if is_number else 0, dtype=blank.dtype)
