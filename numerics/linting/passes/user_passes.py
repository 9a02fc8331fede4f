"""Running a pass, in whichever of the usual shapes its author gave it."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from numerics._support.errors import NumericsError
from numerics._support.torch_internals.decompositions import composite_decompositions
from numerics._support.torch_internals.graph_edits import (
    copied_graphs,
    graph_modules,
    with_flat_calls,
    with_graphs,
)
from numerics.linting.passes.exports import example_of, exported_like, flat_module, private_copy, user_inputs

_FORMS = {"graph_module": fx.GraphModule, "exported_program": ExportedProgram, "graph": fx.Graph}
_NAMES = {"exported_program": ("ep", "exported", "exported_program", "program", "prog"), "graph": ("graph",)}

State = ExportedProgram | fx.GraphModule


@dataclass(frozen=True)
class Pass:
    """A user's compiler pass, with the form of graph that it takes."""

    function: Callable[..., Any]
    takes: str | None
    """None where nothing says."""


def passes_of(given: Any, takes: str | None) -> list[Pass]:
    """A pass, a decomposition table, or a list of those."""
    if takes not in (None, *_FORMS):
        raise NumericsError(f"takes is {takes!r}. Give one of: {', '.join(_FORMS)}.")
    if isinstance(given, list | tuple) and given:
        return [one for value in given for one in passes_of(value, takes)]
    if isinstance(given, Mapping):
        return [Pass(lambda program: _decomposed(program, given), "exported_program")]
    if isinstance(given, type) and issubclass(given, fx.Transformer):
        return [Pass(lambda module: given(module).transform(), "graph_module")]
    if isinstance(given, type) and any("__call__" in vars(value) for value in given.__mro__):
        given = _instance(given)
    if isinstance(given, nn.Module | type) or not callable(given):
        raise NumericsError(
            f"the pass is {given!r:.60}. "
            "Give a function of a graph module, a decomposition table, or a list of those."
        )
    return [Pass(given, takes or _stated_form(given))]


def _instance(kind: type) -> Any:
    try:
        return kind()
    except TypeError as error:
        raise NumericsError(
            f"the pass {kind.__name__} is a class that needs arguments. Give an instance."
        ) from error


def _decomposed(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    """Export keeps `linear` whole, so an entry for `addmm` only fires once composite ops are opened."""
    entries, fired = _by_overload(table), list[Any]()

    def watched(op: Any) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            fired.append(op)
            return entries[op](*args, **kwargs)

        return run

    plain = program.run_decompositions({op: watched(op) for op in entries})
    composites, calls = composite_decompositions(), len(fired)
    left = {
        node.target for module in graph_modules(plain.graph_module).values() for node in module.graph.nodes
    }
    if not entries or left.isdisjoint(composites):
        return plain
    fired.clear()
    opened = program.run_decompositions(composites | {op: watched(op) for op in entries})
    return opened if len(fired) > calls else plain


def _by_overload(table: Mapping[Any, Any]) -> Any:
    """A copy, since export takes entries out of the table that it is given."""
    return {
        overload: function
        for op, function in table.items()
        for overload in ([getattr(op, name) for name in op.overloads()] if hasattr(op, "overloads") else [op])
    }


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _stated_form(function: Callable[..., Any]) -> str | None:
    """What the first parameter's annotation says, or else its name."""
    for first in _parameters(function)[:1]:
        annotation = re.findall(r"\w+", str(first.annotation))
        by_type = [form for form, kind in _FORMS.items() if kind.__name__ in annotation]
        by_name = [form for form, names in _NAMES.items() if first.name in names]
        return next(iter(by_type), None) or next(iter(by_name), None)
    return None


def run_passes(passes: Sequence[Pass], exported: ExportedProgram) -> fx.GraphModule:
    """The flat module that the passes make of a private copy of `exported`."""
    state: State = exported
    for one in passes:
        form = one.takes or "graph_module"
        try:
            state = _run(one, _in_form(state, form, exported), form, exported)
        except AttributeError as error:
            # It asked for what only another form has.
            others = [
                name for name, kind in _FORMS.items() if name != form and hasattr(kind, error.name or "")
            ]
            if not others or not isinstance(error.obj, _FORMS[form]):
                raise
            state = _run(one, _in_form(state, others[0], exported), others[0], exported)
    return flat_module(state) if isinstance(state, ExportedProgram) else state


def _in_form(state: State, form: str, original: ExportedProgram) -> State:
    if isinstance(state, ExportedProgram):
        return private_copy(state) if form == "exported_program" else flat_module(state)
    return exported_like(state, original) if form == "exported_program" else copied_graphs(state)


def _run(one: Pass, state: State, form: str, original: ExportedProgram) -> State:
    positional = (
        parameter
        for parameter in _parameters(one.function)
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    )
    examples = (
        [example_of(original).copies()]
        if sum(parameter.default is parameter.empty for parameter in positional) > 1
        else []
    )
    result = _outcome(one.function(state.graph if form == "graph" else state, *examples), state)
    if isinstance(result, State):
        for module in graph_modules(
            result.graph_module if isinstance(result, ExportedProgram) else result
        ).values():
            module.graph.lint()
            module.recompile()
    if isinstance(result, ExportedProgram):
        return with_graphs(
            result, result.graph_module
        )  # A pass may have replaced a node that the signature names.
    if not isinstance(result, fx.GraphModule):
        return exported_like(result, original)
    if isinstance(state, ExportedProgram) and _is_lifted(result, state):
        return with_graphs(state, result)
    return with_flat_calls(result)


def _outcome(returned: Any, state: State) -> Any:
    """The program in what a pass returned."""
    if isinstance(returned, tuple) and returned:  # A PassResult, or a module with a flag.
        returned = returned[0]
    elif not isinstance(returned, ExportedProgram | nn.Module):
        returned = getattr(returned, "exported_program", getattr(returned, "graph_module", returned))
    module = state.graph_module if isinstance(state, ExportedProgram) else state
    if returned is None or returned is module or returned is module.graph or isinstance(returned, int | list):
        return state  # It worked in place, and may have said what it did.
    if isinstance(returned, fx.Graph):
        return fx.GraphModule(module, returned)
    if not (callable(returned) or isinstance(returned, ExportedProgram)):
        raise TypeError(
            f"it returned a {type(returned).__name__}, and not a graph module or an exported program"
        )
    return returned


def _is_lifted(module: fx.GraphModule, state: ExportedProgram) -> bool:
    """Whether the module takes the weights as inputs, as an exported program's own graph does."""
    count = len(module.graph.find_nodes(op="placeholder"))
    return count == len(state.graph_signature.input_specs) > len(user_inputs(state))
