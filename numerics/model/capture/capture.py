"""From a model and its inputs to a `Program`."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from numerics._support.errors import TargetError, summarize
from numerics._support.formats.floats import HALVES
from numerics._support.formats.precision import AS_IS, Precision
from numerics._support.tensors import named_leaves
from numerics._support.time_limits import stage
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics._support.torch_internals.autocast import exporting_casts
from numerics._support.torch_internals.frames import frames_below
from numerics.model.capture.autocast import Autocasting, OwnRegion, called_under, has_regions
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import CPU, exported_for
from numerics.model.capture.flat import Flat, Preparation
from numerics.model.capture.flatten import flatten
from numerics.model.capture.joint import trace_joint
from numerics.model.capture.retype import retyped
from numerics.model.capture.trace import trace
from numerics.model.program.program import Program, dynamic_shapes
from numerics.model.program.state import seeded
from numerics.model.target import Target

_FIRST_EXPORT_SECONDS = 10
"""What torch may need to set itself up, however small the model."""


class CaptureError(Exception):
    """The model runs, but torch.export cannot capture it."""


@stage("capturing the graph", CaptureError, least=_FIRST_EXPORT_SECONDS)
def capture(
    target: Target,
    precision: Precision = AS_IS,
    seed: int = 0,
    prepare: Preparation | None = None,
    *,
    traced: bool = False,
    share: bool = True,
    regions: list[OwnRegion] | None = None,
) -> Program:
    """Export a copy of the model at `precision`, or trace one run of it. `prepare` may change the copy.

    With `share`, the program holds the model's own memory for each weight that is not cast. The model's
    autocast regions are added to `regions`.
    """
    stored = precision.dtype or target.dtype()
    autocasting = Autocasting(precision, stored)
    try:
        with seeded(seed), autocasting.running():
            if target.gradients:
                program = trace_joint(lambda: Flat(target.runnable(), Copier(precision), prepare))
            elif isinstance(target.model, ExportedProgram):
                program = _adopt(target.ordered(), precision)
            elif traced:
                copying = functools.partial(
                    Copier, precision, ([nn.Parameter] if share else []), deferral="lazy"
                )
                program = trace(lambda: Flat(target, copying(), prepare), whole=not precision.autocast)
            else:
                copier = Copier(precision, share=(nn.Parameter, Tensor) if share else (), deferral="blank")
                program = _export(Flat(target, copier, prepare), target.varying)
                _fill_deferred(program, copier)
    except Exception as error:
        step = "tracing the backward" if target.gradients else "torch.export"
        raise CaptureError(f"{step} failed: {summarize(error)}") from error
    if not program.outputs:
        raise TargetError("the model returns no tensor, so there is nothing to check. Return its results.")
    if regions is not None:
        regions += autocasting.regions
    program = replace(program, dtype=stored, has_open_sizes=any(target.varying))
    is_lowered = precision.autocast and (target.autocast or stored not in HALVES) and stored != "float64"
    return (
        replace(program, dtype=precision.autocast or stored, stored_dtype=stored) if is_lowered else program
    )


def _export(flat: Flat, varying: Sequence[Sequence[int]]) -> Program:
    open_sizes = (dynamic_shapes(varying),) if any(varying) else None
    with frames_below(Flat.forward.__code__), exporting_casts():
        exported = torch.export.export(flat, flat.inputs(), dynamic_shapes=open_sizes, strict=False)
    return flatten(exported, flat.inputs(), flat.input_names, flat.output_names(), flat.module_names)


def _fill_deferred(program: Program, copier: Copier) -> None:
    for name, value in program.weights.items() if copier.deferred else ():
        if isinstance(value, Program):
            _fill_deferred(value, copier)
        elif value.layout == torch.strided and value.data_ptr() in copier.deferred:
            program.weights[name] = copier.deferred[value.data_ptr()][1]


def _adopt(target: Target, precision: Precision) -> Program:
    exported = exported_for(target.model, CPU, Copier().tensor)
    if target.autocast or has_regions(exported):
        exported = _with_casts(target)
    inputs, layout = tree_flatten((target.sample.args, target.sample.kwargs))[0], exported.call_spec.out_spec
    outputs = [name for name, _ in named_leaves(tree_unflatten([0] * layout.num_leaves, layout), "output")]
    program = replace(flatten(exported, inputs, None, outputs, None), dtype=target.dtype())
    return retyped(program, precision, target.sample) if precision.dtype else program


def _with_casts(target: Target) -> ExportedProgram:
    """An exported program holds its regions, and not what they cast. So it is exported again."""
    if any(target.varying):
        raise ValueError("an exported program's autocast is captured for one shape at a time")
    on_cpu = replace(target, model=exported_for(target.model, CPU, Copier().tensor))
    module, sample = on_cpu.runnable().model, Copier().sample(target.sample)
    with exporting_casts(), called_under(target.autocast):
        return torch.export.export(module, sample.args, dict(sample.kwargs), strict=False)
