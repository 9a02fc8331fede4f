"""Branches, loops, sequences and optionals."""

import itertools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from numerics.onnx.ops.dtypes import torch_dtype
from numerics.onnx.ops.refusals import Unsupported
from numerics.onnx.ops.registry import NodeCall, listed, op, ops, single


@op("If")
def _if(condition: Tensor, *, at: NodeCall, then_branch: ir.Graph, else_branch: ir.Graph) -> tuple[Any, ...]:
    return tuple(at.run(then_branch if single(condition) else else_branch, []))


def _stacked(parts: list[Tensor], declared: ir.Value, axis: int = 0) -> Tensor:
    if parts:
        return torch.stack(parts, axis)
    if declared.dtype is None:
        raise Unsupported("no turns and an output of no declared type")
    shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
    return torch.zeros([0, *shape], dtype=torch_dtype(declared.dtype)).movedim(0, axis)


@op("Loop")
def _loop(count: Tensor | None, condition: Tensor | None, *state: Any, at: NodeCall, body: ir.Graph) -> Any:
    going, carried, turns = torch.tensor(True) if condition is None else condition, list(state), []
    for turn in itertools.count() if count is None else range(single(count)):
        # The specification ignores the body's condition if the node has none. Runtimes do not.
        if not single(going):
            break
        going, *results = at.run(body, [torch.tensor(turn), going, *carried])
        carried = results[: len(state)]
        turns.append(results[len(state) :])
    scanned = enumerate(body.outputs[1 + len(state) :])
    return (*carried, *(_stacked([group[index] for group in turns], value) for index, value in scanned))


@op("Scan")
def _scan(
    *inputs: Tensor,
    at: NodeCall,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    if at.opset < 9:
        raise Unsupported("an opset before 9")
    count, zeros = len(inputs) - num_scan_inputs, itertools.repeat(0)
    carried, turns = list(inputs[:count]), []
    ways = zip(inputs[count:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False)
    for slices in zip(*(x.unbind(axis)[:: -1 if back else 1] for x, axis, back in ways), strict=True):
        results = at.run(body, [*carried, *slices])
        carried = results[:count]
        turns.append(results[count:])
    outputs = zip(
        body.outputs[count:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False
    )
    return *carried, *(
        _stacked([turn[index] for turn in turns[:: -1 if back else 1]], value, axis)
        for index, (value, axis, back) in enumerate(outputs)
    )


@op("SequenceMap")
def _sequence_map(*inputs: Any, at: NodeCall, body: ir.Graph) -> tuple[list[Tensor], ...]:
    turns = [
        at.run(body, [group[turn] if isinstance(group, list) else group for group in inputs])
        for turn in range(len(inputs[0]))
    ]
    return tuple([turn[index] for turn in turns] for index in range(len(body.outputs)))


@op("SequenceInsert")
def _insert(sequence: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    place = len(sequence) if position is None else single(position)
    return [*sequence[:place], x, *sequence[place:]]


@op("SequenceErase")
def _erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    rest = list(sequence)
    del rest[-1 if position is None else single(position)]
    return rest


@op("SplitToSequence")
def _split(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(listed(split) if split.ndim else single(split), axis))


ops(
    {
        "SequenceEmpty": lambda dtype=1: [],
        "SequenceConstruct": lambda *parts: list(parts),
        "SequenceAt": lambda sequence, position: sequence[single(position)],
        "SequenceLength": lambda sequence: torch.tensor(len(sequence)),
        "ConcatFromSequence": lambda parts, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(
            parts, axis
        ),
        "Optional": lambda x=None, type=None: x,
        "OptionalHasElement": lambda x=None: torch.tensor(x is not None),
        "OptionalGetElement Identity": lambda x: x,
    }
)
