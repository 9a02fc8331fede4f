"""A model as an exported program that is called as the model is, and inputs to check it on."""

import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from numerics._errors import NumericsError, summarize
from numerics._tensors import copy_of
from numerics._torch import tree_flatten, tree_unflatten
from numerics._torch.editing import copied_graphs, expression, with_flat_calls, with_graphs
from numerics.program.capture import Call, CaptureError, Flat, run_eagerly
from numerics.program.copying import Copier

_RESIZINGS: tuple[tuple[Callable[[int], int], ...], ...] = (
    (lambda size: size + 3, lambda size: 2 * size),
    (lambda size: size - 1, lambda size: size // 2),
)
"""A larger size and a smaller. The second of each pair serves a model that needs a multiple of something."""


@dataclass(frozen=True)
class Feed:
    """The flat inputs of one call."""

    label: str
    values: tuple[Any, ...]

    def copies(self) -> list[Any]:
        return [copy_of(each) if isinstance(each, Tensor) else each for each in self.values]


def export(call: Call, dtype: str | None, dynamic_shapes: Any = None) -> ExportedProgram:
    """The model in `dtype`. Raises `CaptureError` where torch.export rejects it."""
    run_eagerly(call)
    if isinstance(call.model, ExportedProgram):
        if dtype not in (None, call.dtype()) or dynamic_shapes is not None:
            raise NumericsError(
                f"the program is already exported, in {call.dtype()}, and its dtype and dynamic shapes are "
                "part of it. Export it as you want it, or give the model itself."
            )
        result = with_graphs(call.model, copied_graphs(call.model.graph_module))
        result.example_inputs = call.args, dict(call.kwargs)
        return result
    wanted = getattr(torch, dtype) if dtype else None
    model: Any = Flat(call, wanted).model
    if isinstance(call.model, types.FunctionType | types.MethodType):
        model.forward = _as_forward(model.function)
    copier = Copier(wanted)
    leaves, layout = tree_flatten((call.args, dict(call.kwargs)))
    args, kwargs = tree_unflatten(
        [copier.tensor(each).detach() if isinstance(each, Tensor) else copier.value(each) for each in leaves],
        layout,
    )
    return _export(model, args, kwargs, dynamic_shapes)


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


def _export(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    try:
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise CaptureError(f"torch.export failed: {summarize(error)}") from error


def private_copy(exported: ExportedProgram) -> ExportedProgram:
    """With graphs, weights and example inputs of its own."""
    result = with_graphs(exported, copied_graphs(exported.graph_module), Copier(None).tensor)
    result.example_inputs = Copier(None).value(exported.example_inputs)
    return result


def flat_module(exported: ExportedProgram) -> fx.GraphModule:
    """A graph module with weights of its own, flat inputs and flat outputs."""
    return with_flat_calls(private_copy(exported).module(check_guards=False))


def call_of(exported: ExportedProgram, feed: Feed) -> Call:
    return Call(exported, *tree_unflatten(feed.copies(), exported.call_spec.in_spec))


def user_inputs(exported: ExportedProgram) -> list[fx.Node]:
    pairs = zip(
        exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
    )
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def example_of(exported: ExportedProgram) -> Feed:
    args, kwargs = exported.example_inputs
    keywords = exported.call_spec.in_spec.child(1).context
    return Feed("", tuple(tree_flatten((args, {key: kwargs[key] for key in keywords}))[0]))


def exported_like(flat: Any, original: ExportedProgram) -> ExportedProgram:
    """A flat module or function, exported on the inputs of `original` and with the same sizes left open."""
    shapes = tuple(_open_sizes(node.meta.get("val")) for node in user_inputs(original))
    if not isinstance(flat, fx.GraphModule):
        flat, shapes = _Calling(flat), (shapes,)
    return _export(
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


def feeds_of(exported: ExportedProgram) -> Iterator[Feed]:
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
                if any(each.free_symbols for each in shape)
            )
            feed = Feed(f" at sizes {label}", tuple(map(_resized, example.values, wanted)))
            if other != sizes and _accepts(exported, feed):
                yield feed
                break


def _sizes(value: Any) -> tuple[Any, ...]:
    return (
        tuple(value.shape)
        if isinstance(value, Tensor)
        else (value,)
        if type(value) in (int, torch.SymInt)
        else ()
    )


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


def _accepts(exported: ExportedProgram, feed: Feed) -> bool:
    call = call_of(exported, feed)
    try:
        private_copy(exported).module()(*call.args, **call.kwargs)
    except Exception:
        return False
    return True
