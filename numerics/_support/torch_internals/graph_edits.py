"""Editing exported programs, with their signatures, fake values and symbolic sizes kept true."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.utils._pytree import tree_leaves, tree_map

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def graph_modules(root: fx.GraphModule) -> dict[str, fx.GraphModule]:
    """The module and its branches, loop bodies and regions, by path."""
    return {path: module for path, module in root.named_modules() if isinstance(module, fx.GraphModule)}


def copied_graphs(root: fx.GraphModule) -> fx.GraphModule:
    """A copy with graphs of its own, and the same weights and node names."""
    held = (
        value
        for module in root.modules()
        for value in (*module.parameters(), *module.buffers(), *vars(module).values())
    )
    memo: dict[int, Any] = {
        id(value): value for value in held if isinstance(value, Tensor | torch.ScriptObject)
    }
    memo |= {id(module.meta): dict(module.meta) for module in graph_modules(root).values()}
    result = copy.deepcopy(root, memo)
    for old, new in zip(graph_modules(root).values(), graph_modules(result).values(), strict=True):
        for theirs, ours in zip(old.graph.nodes, new.graph.nodes, strict=True):
            ours.name = theirs.name  # A copy renames `input`, which the signature still names.
        new.recompile()
    return result


def with_graphs(
    exported: ExportedProgram, root: fx.GraphModule, weight: Callable[[Tensor], Tensor] | None = None
) -> ExportedProgram:
    """`exported` with an edited copy of its graphs, and `weight` applied to each tensor that it holds."""
    signature = copy.deepcopy(exported.graph_signature)
    for given, node in zip(signature.input_specs, root.graph.find_nodes(op="placeholder"), strict=True):
        given.arg.name = node.name
    outputs: Any = root.graph.output_node().args[0]
    for spec, value in zip(signature.output_specs, outputs, strict=True):
        if isinstance(value, fx.Node):
            spec.arg.name = value.name
        elif not isinstance(spec.arg, ConstantArgument):
            spec.arg = ConstantArgument("", value)
    state, constants = (
        {
            name: weight(tensor) if weight and isinstance(tensor, Tensor) else tensor
            for name, tensor in held.items()
        }
        for held in (exported.state_dict, exported.constants)
    )
    result = exported._update(root, signature, state_dict=state, constants=constants)
    result._guards_code = list(getattr(exported, "_guards_code", ()))
    used = {symbol for node in _nodes(root) for symbol in _symbols(node.meta.get("val"))}
    for symbol in [
        constraint
        for constraint in result.range_constraints
        if _is_unbacked(constraint) and constraint not in used
    ]:
        del result.range_constraints[symbol]
    return result


def with_flat_calls(module: fx.GraphModule) -> fx.GraphModule:
    """The module, changed to take flat positional inputs and to return a flat tuple."""
    for node in module.graph.find_nodes(op="call_module", target="_guards_fn"):
        module.graph.erase_node(node)
    for node in module.graph.find_nodes(op="placeholder"):
        node.target = node.name
    output = module.graph.output_node()
    output.args = (tuple(tree_leaves(output.args[0])),)
    module.graph.set_codegen(fx.graph.CodeGen())
    return fx.GraphModule(module, module.graph)


@contextlib.contextmanager
def faking(root: fx.GraphModule) -> Iterator[None]:
    """Let ops run on the graph's fake values, and assume nothing new about its sizes."""
    fakes = (leaf for node in root.graph.nodes for leaf in tree_leaves(node.meta.get("val")))
    mode = next((fake.fake_mode for fake in fakes if hasattr(fake, "fake_mode")), None)
    with contextlib.ExitStack() as stack:
        if mode is not None:
            stack.enter_context(mode)
            stack.enter_context(enable_python_dispatcher())
            if mode.shape_env is not None:
                stack.enter_context(mode.shape_env.suppress_guards())
        yield


def expression(size: Any) -> Any:
    """A size as a SymPy expression or an int."""
    return size.node.expr if isinstance(size, _SYMBOLIC) else size


def largest(size: int | torch.SymInt) -> float:
    if isinstance(size, int):
        return size
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper.is_Integer else float("inf")


def substitute_reads(root: fx.GraphModule, reads: list[tuple[Any, Any]]) -> None:
    """Each pair is a number that was read from a tensor, and what it is now known to be.

    The first was a symbol of its own in the sizes of later values, and nothing defines that any more.
    """
    known: dict[Any, Any] = {}
    for old, new in reads:
        if isinstance(old, torch.SymInt) and _is_unbacked(old.node._expr):
            known[old.node._expr] = expression(_substituted(new, known))
    for node in _nodes(root) if known else ():
        if _symbols(node.meta.get("val")) & known.keys():
            node.meta["val"] = tree_map(lambda value: _substituted(value, known), node.meta["val"])
            node.meta.pop("tensor_meta", None)


def _substituted(value: Any, known: Mapping[Any, Any]) -> Any:
    import sympy  # type: ignore[import-untyped]
    from torch.fx.experimental.sym_node import SymNode

    if not _symbols(value) & known.keys():
        return value
    if isinstance(value, Tensor):
        shape, strides = (
            [_substituted(number, known) for number in part] for part in (value.shape, value.stride())
        )
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    result, kind = sympy.sympify(value.node._expr.xreplace(known)), value.node.pytype
    if not result.free_symbols:
        return kind(result)
    return type(value)(SymNode(result, value.node.shape_env, kind, None))


def _symbols(value: Any) -> set[Any]:
    parts = ((*leaf.shape, *leaf.stride()) if _is_strided(leaf) else (leaf,) for leaf in tree_leaves(value))
    return {
        name
        for part in parts
        for item in part
        if isinstance(item, _SYMBOLIC)
        for name in item.node._expr.free_symbols
    }


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_unbacked(symbol: Any) -> bool:
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    return symbol.is_Symbol and symbol_is_type(symbol, SymT.UNBACKED_INT)


def _nodes(root: fx.GraphModule) -> list[fx.Node]:
    return [node for module in graph_modules(root).values() for node in module.graph.nodes]
