"""`assert_close`: two results, held to the tolerance of the op that made them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import NumericsError
from numerics._support.formats.floats import FLOATS, format_of, name_of
from numerics._support.formats.rounding import roundoff
from numerics._support.tensors import copy_of, map_tensors, named_leaves, results_of
from numerics._support.torch_internals import OpOverload, find_op
from numerics.policy.load import PolicyLike, load_policy
from numerics.policy.lookup import Tolerance
from numerics.policy.ops import op_name
from numerics.policy.rules import Site
from numerics.reference.bounds import allowance
from numerics.reference.judge.elements import excess
from numerics.reference.judge.measure import as_tensor, measure
from numerics.reference.scales import typical_sizes
from numerics.reference.spreads import spreads_of
from numerics.reference.spreads.spread import Spread, WideCall, rounded, size_of, summed
from numerics.reference.wide import run_wide, wide_call, widen

_ASSUMED_TERMS = 1024
_ANY_OP = "aten.linalg_matmul.default"
"""With no op named, a result is held to what the policy allows a product."""


def assert_close(
    actual: Any,
    expected: Any,
    op: object = None,
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    policy: PolicyLike = None,
) -> None:
    """Raise `AssertionError` unless `actual` is within `op`'s tolerance of `expected`.

    Both may be tensors, arrays, numbers, or nestings of these. `expected` may be wider, and float64 is
    best; one that is not wider has an error of its own, and doubles the tolerance.

    `args` and `kwargs` are the op's own, and let the tolerance follow from its data. Without them, a
    sum is taken to have 1,024 terms, and to be of the size of `expected`.
    """
    __tracebackhide__ = True
    if op is None and args is not None:
        raise NumericsError("args= are the arguments of an op. Name it with op=.")
    loaded, name = load_policy(policy), _ANY_OP if op is None else op_name(op)
    ours, theirs = _leaves(actual, expected)
    for index, (path, value) in enumerate(ours.items()):
        where = f"{'the result' if op is None else name}{path}"
        wanted = theirs[path]
        if value is None or isinstance(value, str) or wanted is None or isinstance(wanted, str):
            if type(value) is not type(wanted) or value != wanted:
                raise AssertionError(f"{where} is {value!r}, expected {wanted!r}")
            continue
        got, exact = as_tensor(value).cpu(), as_tensor(wanted).cpu()
        if problem := _mismatch(got, exact, isinstance(wanted, Tensor)):
            raise AssertionError(f"{where} has the {problem}")
        form = format_of(got.dtype)
        dtype = form.name if form and form.name in FLOATS else name_of(got.dtype)
        tolerance = loaded.tolerance_at(Site(name, dtype))
        if tolerance.kind == "unclassified":
            raise NumericsError(
                f"{name} has no class, and so no tolerance. Give it treat_as or atol in a policy rule."
            )
        spread = (
            _assumed(widen(exact), tolerance)
            if args is None
            else _derived(name, args, kwargs, got, tolerance, index)
        )
        allowed = allowance(widen(exact) if form else exact.double(), got.dtype, tolerance, spread)
        if tolerance.kind == "derived" and roundoff(exact.dtype) >= roundoff(got.dtype):
            allowed = 2 * allowed
        if (found := excess(got, exact, allowed)).over:
            overall = measure(got, exact)
            sums = tolerance.kind == "derived" and tolerance.sum_factor and args is None and form
            raise AssertionError(
                f"{where} in {name_of(got.dtype)} is not close: {found}\n"
                f"  overall  cosine {overall.cosine:.9g}, "
                f"relative L2 {overall.relative_l2:.3g}, {overall.max_ulp:.3g} ulp\n"
                "  rule     "
                f"{tolerance if form or tolerance.kind == 'override' else 'integers must be equal'}"
                + (
                    "\n  If the inputs cancel, pass op= and args= so that the tolerance follows from them."
                    if sums
                    else ""
                )
            )


def _leaves(actual: Any, expected: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    __tracebackhide__ = True
    ours, theirs = dict(named_leaves(actual)), dict(named_leaves(expected))
    if (
        (list(ours) == [""] or list(theirs) == [""])
        and not isinstance(actual, Mapping)
        and not isinstance(expected, Mapping)
    ):
        return {"": actual}, {"": expected}  # A tensor against nested lists of numbers.
    names = _paired(actual, expected)
    if names is None:
        raise AssertionError(f"the structures differ: got {list(ours)}, expected {list(theirs)}")
    if not ours:
        raise AssertionError("there is nothing to compare: both sides are empty containers")
    return ours, {path: theirs[names[path]] for path in ours}


def _paired(actual: Any, expected: Any) -> dict[str, str] | None:
    """The path of each leaf's counterpart, or None if the structures differ.

    Leaves go by name. Only a named tuple against a plain sequence goes by position.
    """
    ours, theirs = ([path for path, _ in named_leaves(value)] for value in (actual, expected))
    if set(ours) == set(theirs):
        return {path: path for path in ours}
    if isinstance(actual, Mapping) and isinstance(expected, Mapping) and actual.keys() == expected.keys():
        parts = [(f"[{key!r}]", f"[{key!r}]", actual[key], expected[key]) for key in actual]
    elif (
        isinstance(actual, tuple | list)
        and isinstance(expected, tuple | list)
        and len(actual) == len(expected)
    ):
        first, second = _steps(actual), _steps(expected)
        if first != second and hasattr(actual, "_fields") and hasattr(expected, "_fields"):
            return None
        parts = list(zip(first, second, actual, expected, strict=True))
    else:
        return None
    names: dict[str, str] = {}
    for own, other, *values in parts:
        if (inner := _paired(*values)) is None:
            return None
        names |= {own + path: other + partner for path, partner in inner.items()}
    return names


def _steps(sequence: Sequence[Any]) -> list[str]:
    fields = getattr(sequence, "_fields", None)
    return [f".{name}" for name in fields] if fields else [f"[{index}]" for index in range(len(sequence))]


def _mismatch(got: Tensor, exact: Tensor, typed: bool) -> str | None:
    """A reference may be wider than the result, but not narrower, nor of another kind."""
    if got.shape != exact.shape:
        return f"wrong shape: got {list(got.shape)}, expected {list(exact.shape)}"
    floating = format_of(got.dtype) and format_of(exact.dtype) and got.is_complex() == exact.is_complex()
    wider = floating and roundoff(exact.dtype) < roundoff(got.dtype) and roundoff(exact.dtype) <= 2.0**-24
    if typed and got.dtype != exact.dtype and not wider:
        return f"wrong dtype: got {name_of(got.dtype)}, expected {name_of(exact.dtype)}"
    return None


def _assumed(exact: Tensor, tolerance: Tolerance) -> Spread:
    size = size_of(exact.double() if not exact.is_complex() else exact)
    if tolerance.op_class in ("pointwise", "range"):
        return rounded(size)
    is_softmax = tolerance.op_class == "softmax" and bool((exact.real >= 0).all())
    typical = 0.0 if is_softmax else typical_sizes(size)
    scale = size + typical
    return summed(_ASSUMED_TERMS, scale, size) + Spread(inner=typical / 4, products=scale)


def _derived(
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    got: Tensor,
    tolerance: Tolerance,
    index: int,
) -> Spread:
    args, kwargs = map_tensors(
        copy_of, ((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))
    )
    found = find_op(name)
    overloads = (
        [found] if isinstance(found, OpOverload) else [getattr(found, value) for value in found.overloads()]
    )
    for overload in overloads:
        try:
            results = widen(results_of(run_wide(overload, args, kwargs or {}, got.dtype)))
        except (RuntimeError, TypeError):
            continue
        if index < len(results) and isinstance(results[index], Tensor) and results[index].shape == got.shape:
            call = WideCall(overload, *wide_call(overload, args, kwargs or {}, got.dtype), results, got.dtype)
            with torch.no_grad():
                return spreads_of(call, tolerance.op_class)[index]
    raise NumericsError(
        f"{name} gives no result of shape {list(got.shape)} for these args. Pass those of the ATen op."
    )
