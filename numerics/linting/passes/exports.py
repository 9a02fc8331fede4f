"""Copies and flat forms of an exported program, and inputs to check it on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from numerics._support.tensors import copy_of
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics._support.torch_internals.graph_edits import (
    copied_graphs,
    expression,
    with_flat_calls,
    with_graphs,
)
from numerics.model.capture.as_called import export_module
from numerics.model.capture.copier import Copier
from numerics.model.capture.devices import CPU, exported_for
from numerics.model.program.sample import Sample
from numerics.model.target import Target

_RESIZINGS: tuple[tuple[Callable[[int], int], ...], ...] = (
    (lambda size: size + 3, lambda size: 2 * size),
    (lambda size: size - 1, lambda size: size // 2),
)
"""A larger size and a smaller. The second of each pair serves a model that needs a multiple of something."""


@dataclass(frozen=True)
class Example:
    """The flat inputs of one call."""

    label: str
    values: tuple[Any, ...]

    def copies(self) -> list[Any]:
        return [copy_of(value) if isinstance(value, Tensor) else value for value in self.values]


def private_copy(exported: ExportedProgram) -> ExportedProgram:
    """With graphs, weights and example inputs of its own."""
    result = with_graphs(exported, copied_graphs(exported.graph_module), Copier(device=None).tensor)
    result.example_inputs = Copier(device=None).value(exported.example_inputs)
    return result


def flat_module(exported: ExportedProgram) -> fx.GraphModule:
    """A graph module on the CPU with weights of its own, flat inputs and flat outputs."""
    return with_flat_calls(
        private_copy(exported_for(exported, CPU, Copier().tensor)).module(check_guards=False)
    )


def call_of(exported: ExportedProgram, example: Example) -> Target:
    return Target(exported, Sample(*tree_unflatten(example.copies(), exported.call_spec.in_spec)))


def user_inputs(exported: ExportedProgram) -> list[fx.Node]:
    pairs = zip(
        exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
    )
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def example_of(exported: ExportedProgram) -> Example:
    args, kwargs = exported.example_inputs
    keywords = exported.call_spec.in_spec.child(1).context
    return Example("", tuple(tree_flatten((args, {key: kwargs[key] for key in keywords}))[0]))


def exported_like(flat: Any, original: ExportedProgram) -> ExportedProgram:
    """A flat module or function, exported on the inputs of `original` and with the same sizes left open."""
    shapes = tuple(_open_sizes(node.meta.get("val")) for node in user_inputs(original))
    if not isinstance(flat, fx.GraphModule):
        flat, shapes = _Calling(flat), (shapes,)
    return export_module(
        flat, tuple(example_of(original).copies()), {}, shapes if any(tree_flatten(shapes)[0]) else None
    )


def _open_sizes(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return torch.export.Dim.AUTO if isinstance(value, torch.SymInt) else None
    return {
        dim: torch.export.Dim.AUTO for dim, size in enumerate(value.shape) if isinstance(size, torch.SymInt)
    } or None


class _Calling(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def examples_of(exported: ExportedProgram) -> Iterator[Example]:
    """The example inputs. Where sizes are dynamic, also larger and smaller ones that the program takes."""
    yield (example := example_of(exported))
    shapes = [
        [sympy.sympify(expression(size)) for size in _sizes(node.meta.get("val"))]
        for node in user_inputs(exported)
    ]
    given = [
        zip(shape, _sizes(value), strict=False) for shape, value in zip(shapes, example.values, strict=True)
    ]
    sizes = {
        symbol: int(next(iter(sympy.solve(formula - size, symbol))))
        for pairs in given
        for formula, size in pairs
        if len(formula.free_symbols) == 1
        for symbol in formula.free_symbols
    }
    for resizings in _RESIZINGS if sizes else ():
        for resize in resizings:
            other = {symbol: _within(resize(size), symbol, exported) for symbol, size in sizes.items()}
            wanted = [[int(formula.xreplace(other)) for formula in shape] for shape in shapes]
            label = ", ".join(
                str(new)
                for new, shape in zip(wanted, shapes, strict=True)
                if any(size.free_symbols for size in shape)
            )
            resized = Example(f" at sizes {label}", tuple(map(_resized, example.values, wanted)))
            if other != sizes and _accepts(exported, resized):
                yield resized
                break


def _sizes(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return tuple(value.shape)
    return (value,) if type(value) in (int, torch.SymInt) else ()


def _within(size: int, symbol: Any, exported: ExportedProgram) -> int:
    limits = exported.range_constraints.get(symbol)
    return max(size, 2) if limits is None else int(min(max(size, limits.lower, 1), limits.upper))


def _resized(value: Any, shape: list[int]) -> Any:
    """The example's own values, cut or repeated, since a model may need them to be indices or a mask."""
    if not isinstance(value, Tensor):
        return shape[0] if shape else value
    for dim, size in enumerate(shape):
        if size != value.shape[dim] and value.shape[dim]:
            value = value.index_select(dim, torch.arange(size) % value.shape[dim])
    return value


def _accepts(exported: ExportedProgram, example: Example) -> bool:
    target = call_of(exported, example)
    try:
        private_copy(exported).module()(*target.sample.args, **target.sample.kwargs)
    except Exception:
        return False
    return True
