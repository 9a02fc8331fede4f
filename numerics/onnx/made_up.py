"""Valid inputs for a model that comes with none."""

from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor

from numerics._support.errors import TargetError, summarize, unknown
from numerics._support.tensors import tensors_in
from numerics._support.time_limits import is_out_of_time
from numerics.model.inputs.domains import Domain
from numerics.model.program.sample import Sample
from numerics.model.program.state import seeded
from numerics.onnx.model import OnnxModel, torch_dtype_of
from numerics.onnx.ops.refusals import UnknownOp

_SIZES = ((2, 16), (1, 16), (1, 64), (1, 224), (1, 1024), (1, 3), (1, 1))
"""The batch size and the size of other open dimensions, in the order in which they are tried."""
_PASSING_ON = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Transpose")


def made_up_sample(model: OnnxModel, seed: int, given: Mapping[str, int]) -> Sample:
    """The first inputs on which the model runs, and if any will do, gives no NaN."""
    if others := [name for name, value in model.inputs.items() if torch_dtype_of(value) is None]:
        raise TargetError(
            f'input "{others[0]}" of {model.name} is no tensor of numbers. Give a model that takes those.'
        )
    named = {
        str(dim)
        for value in model.inputs.values()
        for dim in value.shape or ()
        if getattr(dim, "value", None)
    }
    if wrong := [name for name in given if name not in named]:
        hint = (
            unknown("dimension", wrong[0], named)
            if named
            else "its inputs have no open dimension with a name."
        )
        raise TargetError(f"{model.name}: {hint} For other shapes, give compare some --samples.")
    problem = ""
    for sizes in _SIZES:
        samples = []
        for positive in (False, True):
            with seeded(seed):
                samples.append(_drawn(model, dict(given), *sizes, positive))
            try:
                outputs = tensors_in(model(*samples[-1].args))
            except UnknownOp:  # The comparison will say so.
                return samples[-1]
            except (RuntimeError, IndexError, ValueError) as error:
                if is_out_of_time(error):  # The comparison will say so, too.
                    return samples[-1]
                problem = problem or summarize(error, 160)
                break
            if not any(bool(output.isnan().any()) for output in outputs):
                return samples[-1]
        else:
            return samples[0]
    raise TargetError(
        f"no valid inputs could be made up for {model.name} ({problem}). Give some with --samples."
    )


def _drawn(model: OnnxModel, known: dict[str, int], batch: int, length: int, positive: bool) -> Sample:
    def size(dim: int | ir.SymbolicDim, axis: int, rank: int) -> int:
        if isinstance(dim, int) and dim >= 0:
            return dim
        usual = batch if axis == 0 and rank > 1 else length
        terms = [part.strip() for part in str(getattr(dim, "value", None) or "").split("+")]
        return sum(
            int(term) if term.isdigit() else known.setdefault(term, usual) if term else usual
            for term in terms
        )

    shapes = {
        name: [length] * 2 if value.shape is None else list(value.shape)
        for name, value in model.inputs.items()
    }
    sized = {
        name: [size(dim, axis, len(dims)) for axis, dim in enumerate(dims)]
        for name, dims in sorted(
            shapes.items(), key=lambda item: -len(item[1])
        )  # So that `batch` is met as one.
    }
    length = min((group[-1] for group in sized.values() if len(group) > 1 and group[-1]), default=length)
    return Sample(
        tuple(_values(value, sized[name], length, positive) for name, value in model.inputs.items())
    )


def _values(value: ir.Value, shape: list[int], length: int, positive: bool) -> Tensor:
    dtype = torch_dtype_of(value) or torch.float32
    return Domain.declared(str(value.name), dtype, len(shape), _rows_looked_up(value)).drawn(
        shape, length, positive
    )


def _rows_looked_up(value: ir.Value) -> int | None:
    """The length of the shortest table that the value indexes."""
    found = []
    for node, place in value.uses():
        table = node.inputs[0]
        if node.op_type in _PASSING_ON and place == 0:
            found.append(_rows_looked_up(node.outputs[0]))
        elif node.op_type == "Gather" and place == 1 and table is not None and table.shape:
            found.append(table.shape[node.attributes.get_int("axis", 0)])
    return min((number for number in found if isinstance(number, int)), default=None)
