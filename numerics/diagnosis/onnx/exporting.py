"""A torch model as an ONNX file of our own, for a fix or a repro that is to be one."""

import re
from dataclasses import replace
from typing import Any

import torch

from numerics._support.errors import NumericsError, is_out_of_memory, summarize
from numerics._support.formats.precision import Precision
from numerics._support.logs import LOG
from numerics._support.torch_internals.onnx_registry import one_onnx_registry
from numerics.comparison.calls import Calls
from numerics.model.capture.flat import input_names
from numerics.model.program.program import dynamic_shapes
from numerics.model.program.sample import varying_dims
from numerics.model.target import Target
from numerics.onnx.reading import name_all
from numerics.onnx.target import OnnxTarget

NAME = "its ONNX export"


def exported(calls: Calls, precision: Precision) -> OnnxTarget:
    """With every dimension open that the model allows, or failing that, those that vary among the samples."""
    sample, samples = calls.first.source.target.sample, calls.samples
    span = samples.spanning(samples.families[0]) if samples else [sample]
    choices = [tuple(tuple(range(tensor.ndim)) for tensor in sample.tensors), varying_dims(span)]
    for varying in dict.fromkeys(choices):
        try:
            model = _export(calls, replace(calls.first.source.target, sample=span[0]), varying)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            LOG.debug("the export with open dimensions %s failed", varying, exc_info=True)
            problem = summarize(error.__cause__ or error, 200)
        else:
            name_all(model)
            made = OnnxTarget(model, NAME)
            made.precision = precision
            return made
    raise NumericsError(
        f"the model cannot be exported to ONNX: {problem}. Export it yourself and give that file as the "
        "target, or ask for the fix as a policy, F.toml."
    )


def _export(calls: Calls, target: Target, varying: tuple[tuple[int, ...], ...]) -> Any:
    source = calls.first.source.at(target, calls.first.source.eager)
    is_fit = not any(varying) and not source.original.draws  # A file must draw its own numbers.
    program = (source if is_fit else source.with_open_sizes(varying)).original
    inputs = tuple(tensor.contiguous() for tensor in program.feed(source.target.sample).tensors)
    shapes = dynamic_shapes(varying) if any(varying) else None
    graph = torch.export.export(program.module(), inputs, dynamic_shapes=shapes, strict=False)
    names = [
        re.sub(r"\W+", "_", name).strip("_") for name in (*input_names(source.target), *program.output_names)
    ]
    outputs = [re.sub(r"^output_(?=\D)", "", name) for name in names[len(inputs) :]]
    outputs = [f"output_{name}" if name in names[: len(inputs)] else name for name in outputs]
    with one_onnx_registry():
        made = torch.onnx.export(
            graph, dynamo=True, verbose=False, input_names=names[: len(inputs)], output_names=outputs
        )
    assert made is not None
    return made.model
