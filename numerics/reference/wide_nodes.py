"""Computing a graph's nodes wide, and rounding them to the dtypes that the graph gives them."""

from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.errors import call_op
from numerics._support.formats.floats import format_of
from numerics._support.formats.rounding import narrow
from numerics._support.long_convolutions import kernel_for
from numerics._support.tensors import map_tensors, results_of, tensors_in
from numerics._support.torch_internals import Args, Kwargs, OpOverload
from numerics.model.program.nodes import info
from numerics.policy.ops import family
from numerics.reference.wide import run_wide, wide_dtype

_FREE_SIGNS = {"linalg_eigh": (1,), "linalg_svd": (0, 2), "svd": (0, 2)}
"""The results that hold vectors whose sign is open."""


def operand_dtype(node: fx.Node) -> torch.dtype | None:
    """The dtype of the node's first floating input, or else of its first floating result."""
    dtypes = (dtype for other in (*node.all_input_nodes, node) for dtype in info(other).dtypes)
    return next((dtype for dtype in dtypes if format_of(dtype)), None)


def run_as_written(node: fx.Node, args: Args, kwargs: Kwargs) -> Any:
    """Run the node in its own dtypes, on inputs that may be wider."""
    declared: list[torch.dtype] = []
    fx.node.map_arg((node.args, node.kwargs), lambda other: declared.extend(filter(None, info(other).dtypes)))
    if len(declared) == len(tensors_in((args, kwargs))):
        dtypes = iter(declared)
        args, kwargs = map_tensors(lambda tensor: tensor.to(next(dtypes)), (args, kwargs))
    return call_op(kernel_for(node.target), args, kwargs)


def run_node_wide(node: fx.Node, args: Args, kwargs: Kwargs, unlifted: set[str] | None = None) -> Any:
    """The node's result in float64. An op with no float64 kernel runs as written, and joins `unlifted`."""
    assert isinstance(node.target, OpOverload)
    try:
        result = run_wide(node.target, args, kwargs, operand_dtype(node))
        name = family(str(node.target))
        if unlifted is not None and node.target.namespace != "aten" and _stays_narrow(result):
            unlifted.add(str(node.target))
        if name in _FREE_SIGNS:
            return _with_signs_of(run_as_written(node, args, kwargs), result, name)
        return result
    except (RuntimeError, TypeError, AssertionError, ValueError):
        result = run_as_written(node, args, kwargs)
        if unlifted is not None:
            unlifted.add(str(node.target))
        return result


def _stays_narrow(result: Any) -> bool:
    """A custom op may take float64, and still compute in a dtype of its own."""
    return any(tensor.dtype != wide_dtype(tensor.dtype) for tensor in tensors_in(result))


def _with_signs_of(written: Any, wide: Any, name: str) -> tuple[Any, ...]:
    """A singular vector or eigenvector may point either way. Take the way of the op's own kernel."""
    results, (first, *others) = list(wide), _FREE_SIGNS[name]
    count = wide[1 - first].shape[-1]
    if not wide[first].numel() or wide[first].is_complex():
        return tuple(results)
    signs = torch.where((wide[first] * written[first]).sum(-2, keepdim=True)[..., :count] < 0, -1.0, 1.0)
    for index in (first, *others):
        vectors = results[index] = wide[index].clone()
        (vectors.mT if index == 2 and name == "linalg_svd" else vectors)[..., :count] *= signs
    return tuple(results)


def as_declared(node: fx.Node, value: Any) -> Any:
    """A wide result, correctly rounded to the node's dtypes."""
    details = info(node)
    results = [
        narrow(result, dtype) if isinstance(result, Tensor) and dtype else result
        for result, dtype in zip(results_of(value), details.dtypes, strict=False)
    ]
    return tuple(results) if details.several else next(iter(results), None)
