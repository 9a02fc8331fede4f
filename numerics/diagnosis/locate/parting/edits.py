"""Small changes to one op. If one gives the target's value, it says what differs and on which line."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from numerics._support.errors import call_op
from numerics._support.torch_internals import Args, Kwargs, named_arguments, with_arguments
from numerics.diagnosis.locate.parting.relations import CLAMP, LAYOUT, MASK, OFFSET, POSITION, SCALE
from numerics.diagnosis.locate.parting.values import Values
from numerics.diagnosis.locate.suspects import origins
from numerics.model.program.nodes import info, is_op, op_of
from numerics.policy.ops import families, family, op_class

ACTIVATION, EPSILON, CONSTANT = "wrong_activation", "wrong_epsilon", "wrong_constant"
Edit = Callable[[Args, Kwargs], Any]
"""Gives an op's result from its arguments."""
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu (tanh)": functools.partial(F.gelu, approximate="tanh"),
    "relu6, a clamp at 6": F.relu6,
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    **{name: getattr(F, name) for name in ("relu", "silu", "mish", "elu", "leaky_relu", "softplus")},
    **{name: getattr(F, name) for name in ("hardswish", "hardsigmoid", "sigmoid", "tanh")},
}
_SHIFTS = families("add sub rsub arange triu tril roll")
_MASKING = families("triu tril lt le gt ge")
_NEIGHBOURS = {"lt": torch.le, "le": torch.lt, "gt": torch.ge, "ge": torch.gt}
_OPPOSITES: dict[str, Callable[..., Tensor]] = {
    "add": torch.sub,
    "sub": torch.add,
    "mul": torch.div,
    "div": torch.mul,
}
_NOT_NUMBERS = ("dropout_p", "momentum", "p", "dtype", "layout", "memory_format")


@dataclass(frozen=True)
class Change:
    """An edit, with the cause and the evidence if it mends the value."""

    edit: Edit
    cause: str
    text: str


DROPPED = Change(
    lambda args, _: args[0], "extra_op", "the target has no such op, and without it this is right"
)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return named_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]


def with_argument(values: Values, node: fx.Node, name: str, value: Any) -> Edit:
    op: Any = node.target
    return lambda args, kwargs: values.call(node, *with_arguments(op, args, kwargs, **{name: value}))


def changes(values: Values, node: fx.Node) -> Iterator[Change]:
    """Those that need no fitting."""
    name, given = family(op_of(node)), arguments_of(node)
    is_float = any(dtype and dtype.is_floating_point for dtype in info(node).dtypes)

    def setting(key: str, value: Any, cause: str, what: str = "") -> Change:
        text = f"{what}its {_spoken(key)} is {given[key]!r}, and {value!r} gives the target's value"
        return Change(with_argument(values, node, key, value), cause, text)

    def calling(function: Callable[..., Any], count: int, cause: str, text: str) -> Change:
        return Change(lambda args, _: call_op(function, args[:count], {}), cause, text)

    if name in ACTIVATIONS or name == "hardtanh":
        own = "gelu (tanh)" if given.get("approximate") == "tanh" else name
        yield DROPPED
        for other, function in ACTIVATIONS.items():
            yield calling(function, 1, ACTIVATION, f"its activation is {own}, and the target's is {other}")
    for key, value in given.items():
        if isinstance(value, bool) and key in ("is_causal", "unbiased", "align_corners", "count_include_pad"):
            yield setting(
                key, not value, *((MASK, "the mask differs: ") if key == "is_causal" else (CONSTANT,))
            )
        elif key == "correction":
            yield setting(key, int(value == 0), CONSTANT)
        elif key == "dim" and isinstance(value, int) and name in ("softmax", "log_softmax", "cumsum"):
            yield from (setting(key, dim, LAYOUT) for dim in range(-len(values.shapes[node]), 0))
        elif type(value) is int and name in _SHIFTS and key in ("other", "diagonal"):
            cause, what = (MASK, "the mask") if name in _MASKING else (POSITION, "the position")
            if name in _MASKING or not is_float or _counts(node):
                yield from (setting(key, value + step, cause, f"{what} is shifted: ") for step in (1, -1))
    if name in _NEIGHBOURS:
        text = f"the mask is shifted by one: {_NEIGHBOURS[name].__name__} in place of {name} mends it"
        yield calling(_NEIGHBOURS[name], 2, MASK, text)
    if name in _OPPOSITES and is_float:
        text = f"{_OPPOSITES[name].__name__} in place of {name} gives the target's value"
        yield calling(_OPPOSITES[name], 2, CONSTANT, text)
    swapped = "its two halves are swapped: the other order gives the target's value"
    if name in ("cat", "stack") and len(node.args[0]) == 2:  # type: ignore[arg-type]
        yield Change(
            lambda args, kwargs: values.call(node, (args[0][::-1], *args[1:]), kwargs), LAYOUT, swapped
        )
    elif name in ("chunk", "split", "split_with_sizes", "unbind") and len(info(node).dtypes) == 2:
        yield Change(lambda args, kwargs: values.call(node, args, kwargs)[::-1], LAYOUT, swapped)


def attention_faults(values: Values, node: fx.Node) -> Iterator[Change]:
    """What a port that spells out this attention may get wrong, as changes to the target's op."""
    if op_class(op_of(node)) != "attention" or "attn_mask" not in arguments_of(node):
        return

    def fault(cause: str, text: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Change:
        def edit(args: Args, kwargs: Kwargs) -> Any:
            op: Any = node.target
            changed = change(named_arguments(op, args, kwargs))
            return values.call(node, *with_arguments(op, args, kwargs, **changed))

        return Change(edit, cause, f"its result is that of the target's attention with {text}")

    yield fault(MASK, "no mask", lambda _: {"attn_mask": None, "is_causal": False})
    yield fault(MASK, "only a causal mask", lambda _: {"attn_mask": None, "is_causal": True})
    yield fault(SCALE, "its scores not scaled", lambda _: {"scale": 1.0})
    yield fault(LAYOUT, "queries and keys swapped", lambda was: {"query": was["key"], "key": was["query"]})
    yield fault(LAYOUT, "keys and values swapped", lambda was: {"key": was["value"], "value": was["key"]})


def _counts(node: fx.Node) -> bool:
    return any(is_op(source) and family(op_of(source)) == "arange" for source in origins(node))


def numbers_of(values: Values, node: fx.Node) -> Iterator[tuple[str, float, str, str]]:
    """Each argument that may be fitted: its name, its value, the cause if it is wrong, and a word for it."""
    name = family(op_of(node))
    if not any(dtype and dtype.is_floating_point for dtype in info(node).dtypes):
        return
    for key, value in arguments_of(node).items():
        if key == "scale" and value is None and "attention" in name:
            value = values.shapes[node.all_input_nodes[0]][-1] ** -0.5
        elif key == "eps" and value is None:
            value = torch.finfo(torch.float32).eps
        is_operand = key in ("other", "self", "exponent", "min", "max") and type(value) is int
        if key in _NOT_NUMBERS or not (type(value) is float or is_operand):
            continue
        if key == "eps":
            yield key, value, EPSILON, "epsilon"
        elif key == "scale" or name in ("mul", "div"):
            yield key, value, SCALE, "divisor" if name == "div" else "scale"
        elif name in ("add", "sub"):
            yield key, value, OFFSET, "offset"
        else:
            yield (
                (key, value, CLAMP, f"clamp's {key}")
                if "clamp" in name
                else (key, value, CONSTANT, _spoken(key))
            )


def causal_mask(value: Any) -> Tensor | None:
    """For a square mask, the causal one with the same two values."""
    if (
        not isinstance(value, Tensor)
        or value.dim() < 2
        or value.shape[-1] != value.shape[-2]
        or value.is_complex()
    ):
        return None
    seen, hidden = value[..., -1:, :1], value[..., :1, -1:]
    is_mask = bool(((value == seen) | (value == hidden)).all())
    return (
        torch.where(torch.ones(value.shape[-2:], dtype=torch.bool).tril(), seen, hidden) if is_mask else None
    )


def constants_in(values: Values, nodes: Sequence[fx.Node]) -> list[float]:
    return list(dict.fromkeys(number for node in nodes for _, number, _, _ in numbers_of(values, node)))


def _spoken(key: str) -> str:
    return {"other": "constant", "self": "base"}.get(key, key)
