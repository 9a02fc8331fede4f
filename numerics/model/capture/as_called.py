"""A model as an exported program that is called as the model is, which can be saved and deployed."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from numerics._support.errors import NumericsError, summarize
from numerics._support.formats.precision import Precision
from numerics._support.time_limits import stage
from numerics._support.torch_internals.graph_edits import copied_graphs, with_graphs
from numerics.model.capture.capture import CaptureError
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import OnCpu
from numerics.model.capture.eager import run_eagerly
from numerics.model.capture.flat import Flat
from numerics.model.target import Target


def export_as_called(target: Target, dtype: str | None, dynamic_shapes: Any = None) -> ExportedProgram:
    """The model in `dtype`. Raises `CaptureError` where torch.export rejects it."""
    run_eagerly(target, 0)
    if isinstance(target.model, ExportedProgram):
        if dtype not in (None, target.dtype()) or dynamic_shapes is not None:
            raise NumericsError(
                f"the program is already exported, in {target.dtype()}, and its dtype and dynamic shapes are "
                "part of it. Export it as you want it, or give the model itself."
            )
        result = with_graphs(target.model, copied_graphs(target.model.graph_module))
        result.example_inputs = target.sample.args, dict(target.sample.kwargs)
        return result
    model: Any = Flat(target, Copier(Precision(dtype))).model
    if isinstance(target.model, types.FunctionType | types.MethodType):
        model.forward = _as_forward(model.function)
    sample = Copier(Precision(dtype)).sample(target.sample)
    return export_module(model, sample.args, sample.kwargs, dynamic_shapes)


def _as_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """Export takes the arguments' names from `forward`, and source lines only from frames of that name."""
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__.replace(co_name="forward")
    forward = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    forward.__kwdefaults__ = function.__kwdefaults__
    return forward


@stage("exporting the model", CaptureError)
def export_module(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    try:
        with OnCpu():
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise CaptureError(f"torch.export failed: {summarize(error)}") from error
