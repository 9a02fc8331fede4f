"""What a module's own code may do, read from its source, since `patch` has no inputs to run it on."""

import ast
import builtins
import functools
import inspect
import textwrap
import types
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from numerics.model.casts.patching.functions import named_ops

_OPERATORS: dict[type, tuple[str, ...]] = {
    ast.Add: ("add",),
    ast.Sub: ("sub", "rsub"),
    ast.Mult: ("mul",),
    ast.Div: ("div", "__rdiv__"),
    ast.FloorDiv: ("floor_divide",),
    ast.Mod: ("remainder",),
    ast.Pow: ("pow",),
    ast.MatMult: ("matmul",),
    ast.USub: ("neg",),
    ast.Invert: ("bitwise_not",),
    ast.BitAnd: ("__and__",),
    ast.BitOr: ("__or__",),
    ast.BitXor: ("__xor__",),
    ast.LShift: ("__lshift__",),
    ast.RShift: ("__rshift__",),
    ast.Eq: ("eq",),
    ast.NotEq: ("ne",),
    ast.Lt: ("lt", "gt"),
    ast.Gt: ("lt", "gt"),
    ast.LtE: ("le", "ge"),
    ast.GtE: ("le", "ge"),
    ast.Subscript: ("__setitem__",),
}
_PATHS = ast.If, ast.IfExp, ast.For, ast.While, ast.Try, ast.Match, ast.BoolOp, ast.comprehension
_BOOKKEEPING = ("torch.overrides", "torch._jit_internal", "torch.nn._reduction", "warnings", "logging")
_UNKNOWN = object()
_DEEPEST = 6


@dataclass
class Mentions:
    """The ops and weights that a module's source names."""

    ops: set[str] = field(default_factory=set)
    """Those that the source mentions, on any path."""
    weights: set[str] = field(default_factory=set)
    """The paths, from the module, of the tensors that it mentions."""
    typed: set[str] = field(default_factory=set)
    """The paths of those whose dtype it reads."""
    is_whole: bool = True
    """Whether every call was followed, so that no other op can run."""
    is_straight: bool = True
    """Whether every call of the module runs the same ops."""


def read_module(module: nn.Module) -> Mentions:
    reader = _Reader(module)
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        reader.follow(module.forward, 0)
    return reader.reading


def read_function(function: Any) -> Mentions:
    reader = _Reader(None)
    reader.follow(function, 0)
    return reader.reading


@functools.lru_cache(maxsize=1024)
def _nodes(code: types.CodeType) -> tuple[ast.AST, ...] | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    body = tree.body if isinstance(tree, ast.FunctionDef) else [tree]
    return tuple(node for value in body if not isinstance(value, ast.Raise) for node in ast.walk(value))


class _Reader:
    def __init__(self, module: nn.Module | None) -> None:
        self.reading, self._module = Mentions(), module
        self._seen: set[types.CodeType] = set()

    def follow(self, callee: Any, depth: int) -> None:
        owner = getattr(callee, "__self__", None)
        name, home = getattr(callee, "__name__", ""), getattr(callee, "__module__", None) or ""
        if isinstance(callee, nn.Module) or home.startswith(_BOOKKEEPING):
            return
        if home.partition(".")[0] == "torch" and not isinstance(owner, nn.Module) and named_ops(name):
            self.reading.ops.update(named_ops(name))
        elif isinstance(callee, functools.partial):
            self.follow(callee.func, depth)
        elif isinstance(callee, types.BuiltinFunctionType | type) and home in ("builtins", "math", "torch"):
            self.reading.ops.update(
                op for value in (((name, "add")) if name == "sum" else ()) for op in named_ops(value)
            )
            self.reading.ops.update(named_ops(name) if name in ("abs", "pow") else ())
            self.reading.is_whole &= name not in ("getattr", "map", "eval")
        elif isinstance(callee, types.FunctionType | types.MethodType) and depth < _DEEPEST:
            self._function(inspect.unwrap(getattr(callee, "__func__", callee)), owner, depth)
            self.reading.is_whole &= not hasattr(callee, "__wrapped__")
        else:
            self.reading.is_whole = False

    def _function(self, function: Any, owner: Any, depth: int) -> None:
        code = getattr(function, "__code__", None)
        if code in self._seen:
            return
        if code is None or (nodes := _nodes(code)) is None:
            self.reading.is_whole = False
            self.reading.ops.update(op for name in (code.co_names if code else ()) for op in named_ops(name))
            return
        self._seen.add(code)
        names = {**vars(builtins), **function.__globals__, **dict.fromkeys(code.co_varnames, _UNKNOWN)}
        names |= dict.fromkeys((*code.co_freevars, *code.co_cellvars), _UNKNOWN)
        names |= {code.co_varnames[0]: owner} if owner is not None and code.co_argcount else {}
        for loop in (other for other in nodes if isinstance(other, ast.For | ast.comprehension)):
            if isinstance(loop.target, ast.Name) and isinstance(held := _value(loop.iter, names), nn.Module):
                names[loop.target.id] = held if isinstance(held, nn.Sequential | nn.ModuleList) else _UNKNOWN
        for node in nodes:
            self.reading.is_straight &= not isinstance(node, _PATHS)
            self.reading.ops.update(op for name in _OPERATORS.get(type(node), ()) for op in named_ops(name))
            if isinstance(node, ast.Call):
                self._call(node.func, names, depth + 1)
            elif isinstance(node, ast.Attribute):
                self.reading.ops.update(named_ops(node.attr) if node.attr in ("T", "mT") else ())
                self._attribute(node, names)

    def _call(self, function: ast.expr, names: dict[str, Any], depth: int) -> None:
        callee = _value(function, names)
        method = getattr(Tensor, function.attr, None) if isinstance(function, ast.Attribute) else None
        if callee is not _UNKNOWN and not isinstance(getattr(callee, "__self__", None), Tensor):
            self.follow(callee, depth)
        elif isinstance(function, ast.Attribute) and method:
            self.reading.ops.update(named_ops(function.attr))
            if inspect.isfunction(method) and not named_ops(function.attr):
                self.follow(method, depth)
        elif isinstance(function, ast.Attribute) and ast.unparse(function.value) == "super()":
            for base in type(self._module).__mro__[1:]:
                if inspect.isfunction(inherited := vars(base).get(function.attr)) and base is not nn.Module:
                    self.follow(types.MethodType(inherited, self._module), depth)
        else:
            self.reading.is_whole = False

    def _attribute(self, node: ast.Attribute, names: dict[str, Any]) -> None:
        first, _, path = ast.unparse(node).partition(".")
        if self._module is None or names.get(first) is not self._module:
            return
        value = _value(node, names)
        if node.attr == "dtype":
            self.reading.typed.add(path.removesuffix(".dtype"))
        elif isinstance(value, Tensor) and not isinstance(_value(node.value, names), Tensor):
            self.reading.weights.add(path)
        elif isinstance(value, nn.ParameterList | nn.ParameterDict):
            self.reading.weights.update(f"{path}.{name}" for name, _ in value.named_parameters())


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    """What a dotted name stands for. No property is run to find out."""
    if isinstance(node, ast.Name):
        return names.get(node.id, _UNKNOWN)
    if not isinstance(node, ast.Attribute) or (owner := _value(node.value, names)) is _UNKNOWN:
        return _UNKNOWN
    if isinstance(getattr(type(owner), node.attr, None), property | functools.cached_property):
        return _UNKNOWN
    is_safe = isinstance(owner, nn.Module | types.ModuleType | Tensor | type) or owner is torch.ops
    with warnings.catch_warnings(action="ignore"):  # A deprecated name may be on a path that is never taken.
        return getattr(owner, node.attr, _UNKNOWN) if is_safe else _UNKNOWN
