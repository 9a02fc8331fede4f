"""The model as it was before any cast, lifted to float64."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError
from numerics._support.formats.floats import is_wider
from numerics._support.tensors import map_tensors, results_of
from numerics._support.time_limits import is_out_of_time
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import float_dtypes, info, is_control_flow, op_of, source_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.sizing import FACTOR_BYTES
from numerics.policy.ops import families, family, op_class
from numerics.reference.births import Birth, Births, makes_nan, with_stand_ins
from numerics.reference.decisions import DecidingCall, decision_keys, selects
from numerics.reference.ties import Selection, selection_of
from numerics.reference.wide import depends_on_format, widen
from numerics.reference.wide_nodes import run_as_written, run_node_wide


def index_arithmetic(program: Program) -> set[fx.Node]:
    """Floating nodes that only turn integers into other integers, such as T5's position buckets.

    Their rounding is part of the program's meaning: in float64, `floor(i * scale)` picks other elements.
    """
    from_data: set[fx.Node] = set()
    for node in program.nodes[:-1]:
        # In an ONNX file, the numbers in a formula are weights too.
        is_factor = node.op == "get_attr" and info(node).onnx and info(node).size <= FACTOR_BYTES
        leaf = node.op != "call_function" and not is_factor
        if float_dtypes(node) and (leaf or any(source in from_data for source in node.all_input_nodes)):
            from_data.add(node)
    only_indices: set[fx.Node] = set()
    for node in reversed(program.nodes[:-1]):
        if node not in from_data and not any(source in from_data for source in node.all_input_nodes):
            feeds_indices = all(user in only_indices for user in node.users)
            if feeds_indices or not float_dtypes(node):
                only_indices.add(node)
    return only_indices


class WideInterpreter(Interpreter):
    """Runs a program in float64. Only a cast to a dtype narrower than the model's own still rounds."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.unlifted: set[str] = set()
        """Ops that have no float64 kernel, and so ran as written."""
        self._as_written = program.derived(index_arithmetic)
        self.keys = program.derived(decision_keys, self._as_written)

    def call(self, node: fx.Node, args: Args, kwargs: Kwargs) -> Any:
        # Both branches of a condition, and each turn of a loop, must agree on dtypes.
        return super().call(node, widen(args) if is_control_flow(node) else args, kwargs)

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if node in self._as_written or depends_on_format(op):
            return run_as_written(node, args, kwargs)
        if node in self.keys:
            return self.decide(node, DecidingCall(op, args, kwargs))
        result = run_node_wide(node, args, kwargs, self.unlifted)
        # torch's own cast, since that is the one that the program asks for.
        narrows = self._narrows(node, op)
        return map_tensors(lambda tensor: tensor.to(info(node).dtypes[0]), result) if narrows else result

    def decide(self, node: fx.Node, call: DecidingCall) -> Any:
        """The result of an op that makes discrete decisions."""
        return run_node_wide(node, call.args, call.kwargs, self.unlifted)

    def _narrows(self, node: fx.Node, op: OpOverload) -> bool:
        if not any(is_wider(self.program.dtype, name) for name in float_dtypes(node)):
            return False
        asked = named_arguments(op, node.args, node.kwargs).get("dtype")
        return op_class(str(op)) == "cast" or asked is not None


class _TruthInterpreter(WideInterpreter):
    """Also keeps each decision's outcome, and the scores behind the indices that are returned."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.outcomes: dict[str, Tensor] = {}
        self.selections: dict[fx.Node, Selection] = {}
        self.births = Births()
        self._moves = {node for output in program.outputs for node in _way_of_indices(output)}

    def decide(self, node: fx.Node, call: DecidingCall) -> Any:
        result = super().decide(node, call)
        self.outcomes[self.keys[node]] = call.outcome(result)
        return result

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        result = super().op(node, op, args, kwargs)
        self.births.note(node, args, kwargs, result, is_narrowed=self._narrows(node, op))
        if node not in self._moves:
            return result
        if selects(node):
            found = selection_of(op, args, kwargs, results_of(result)[-1], self.keys.get(node))
        elif (found := self.selections.get(source_of(node.all_input_nodes[0]))) and _reorders(node):
            places = torch.empty_like(args[0], dtype=torch.int64).copy_(found.places)
            found = replace(found, places=super().op(node, op, (places, *args[1:]), kwargs))
        if found:
            self.selections[node] = found
        return result


REORDERING = families(
    "view _unsafe_view reshape flatten unflatten squeeze unsqueeze select slice narrow permute transpose t "
    "expand repeat flip"
)
COPYING = families("to clone contiguous detach alias")


def _reorders(node: fx.Node) -> bool:
    return family(op_of(node)) in REORDERING


def _way_of_indices(output: fx.Node) -> list[fx.Node]:
    """The op that picked an output's indices, and those that only moved them since. Empty for no such op."""
    way, node = [], output
    while info(node).dtypes in ((torch.int64,), (torch.int32,)):
        way.append(source_of(node))
        if selects(way[-1]):
            return way if way[-1] is node or node.args[1] == 1 else []
        if not (_reorders(node) or family(op_of(node)) in COPYING):
            break
        node = node.all_input_nodes[0]
    return []


@dataclass(frozen=True)
class Expected:
    """The truth of one output."""

    value: Tensor
    selection: Selection | None = None
    """Set where the output is indices that one op picked by score."""
    lost: str | None = None
    """How NaN or inf has left too little of it to hold anything against."""


@dataclass(frozen=True)
class Truth:
    """What a program gives for one sample in float64."""

    outputs: Mapping[str, Expected]
    unlifted: tuple[str, ...] = ()
    outcomes: Mapping[str, Tensor] = field(default_factory=dict)
    """What each discrete decision inside the program came to."""
    first_nan: Birth | None = None

    @classmethod
    def of(cls, program: Program, sample: Sample) -> "Truth":
        wide = _TruthInterpreter(program)
        values = widen(wide.run(program, sample.tensors))
        outputs = {
            name: Expected(value, wide.selections.get(source_of(node)) if _way_of_indices(node) else None)
            for name, value, node in zip(program.output_names, values, program.outputs, strict=True)
        }
        births = wide.births
        replaced = _without_nans(program, sample) if births.nan else [None] * len(values)
        for (name, expected), other in zip(list(outputs.items()), replaced, strict=True):
            outputs[name] = replace(expected, lost=births.loss_of(expected.value, other))
        return cls(outputs, tuple(sorted(wide.unlifted)), wide.outcomes, births.nan or births.inf)


class _NanReplacer(WideInterpreter):
    """Puts other numbers in the place of each NaN that an op makes."""

    def op(self, node: fx.Node, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        result = super().op(node, op, args, kwargs)
        return with_stand_ins(node, args, result) if makes_nan(node, args, kwargs, result) else result


def _without_nans(program: Program, sample: Sample) -> list[Tensor | None]:
    try:
        return list(widen(_NanReplacer(program).run(program, sample.tensors)))
    except OpError as error:
        if is_out_of_time(error):
            raise
        return [torch.empty(0)] * len(program.outputs)  # Its NaNs decide whether it runs at all.
