"""Writing casts into source text, around the expressions that are kept wide."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from numerics.diagnosis.deploy.editing.expressions import Expression, Span, value_at

_METHODS = {"float16": "half", "bfloat16": "bfloat16", "float32": "float", "float64": "double"}
_ATOMS = ast.Name, ast.Attribute, ast.Call, ast.Subscript
_FUNCTIONAL = (nn.functional, ""), (nn, ".functional"), (torch, ".nn.functional")
_LAYERS: dict[type, tuple[str, ...]] = {
    nn.Linear: ("linear", "weight", "bias"),
    nn.LayerNorm: ("layer_norm", "normalized_shape", "weight", "bias", "eps"),
    nn.GroupNorm: ("group_norm", "num_groups", "weight", "bias", "eps"),
}
"""Each with its function, and the attributes that are that function's further arguments."""
_FUNCTIONS = ast.FunctionDef, ast.Lambda


def with_casts(
    lines: list[str], functions: list[Mapping[Span, Expression]], narrow: str, wide: str
) -> list[str]:
    """The file's lines, none added and none removed. `functions` has the expressions of each that ran."""
    tree, edits = ast.parse("".join(lines)), []
    for expressions in functions:
        writer = _CastWriter(_placed(tree, expressions), narrow, wide)
        defined = (other for other in ast.walk(tree) if isinstance(other, _FUNCTIONS))
        if holders := [other for other in defined if writer.ran.keys() <= set(ast.walk(other))]:
            writer.statement(holders[-1])
        edits += writer.edits
    encoded = [name.encode() for name in lines]  # A column counts bytes.
    for line, start, end, text in sorted(edits, key=lambda entry: entry[:3])[::-1]:
        encoded[line - 1] = encoded[line - 1][:start] + text.encode() + encoded[line - 1][end:]
    return [value.decode() for value in encoded]


def _placed(tree: ast.AST, expressions: Mapping[Span, Expression]) -> dict[ast.AST, Expression]:
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    exact: dict[Span, ast.expr] = {(e.lineno, e.end_lineno, e.col_offset, e.end_col_offset): e for e in nodes}
    # In a chain over several lines, Python lets a method's call start at the method's name.
    calls: dict[Span, ast.expr] = {
        (e.end_lineno, e.end_col_offset): e for e in nodes if isinstance(e, ast.Call)
    }
    found = (
        (exact.get(span) or calls.get(span[1::2]), expression) for span, expression in expressions.items()
    )
    return {node: expression for node, expression in found if node}


class _CastWriter:
    """Goes through one function in the order of its text, and follows which variables are wide."""

    def __init__(self, ran: dict[ast.AST, Expression], narrow: str, wide: str) -> None:
        self.ran, self._narrow, self._wide = ran, narrow, wide
        self.edits: list[tuple[int, int, int, str]] = []
        """Each is a line, the columns to replace, and the text."""
        self._wide_names: set[str] = set()
        self._scope: Mapping[str, Any] = {}
        self._widened: list[str] = []

    def statement(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                is_wide = self._is_wide(value)
                if is_wide and self._is_read_wide(name, node.end_lineno or 0):
                    self._wide_names.add(name)
                else:
                    self._narrow_if(is_wide, value)
                    self._wide_names.discard(name)
            case _:
                for child in ast.iter_child_nodes(node):
                    if isinstance(child, ast.expr):
                        self._narrow_if(self._is_wide(child), child)
                    else:
                        self.statement(child)

    def _is_wide(self, node: ast.expr) -> bool:
        """Put in the casts that the expression needs inside it."""
        if isinstance(node, ast.Name):
            return isinstance(node.ctx, ast.Load) and node.id in self._wide_names
        operands, ran = {operand: self._is_wide(operand) for operand in _operands(node)}, self.ran.get(node)
        if ran and ran.is_kept:
            self._scope = ran.names
            narrow = [node for node, is_wide in operands.items() if not is_wide and self._is_tensor(node)]
            for child in narrow:
                self._widened.append(ast.unparse(child))
                self._append(child, f".{_METHODS[self._wide]}()")
            if isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
                self._spell_out(node.func, node.args[0])
            return ran.is_float
        if ran and ran.kind in ("view", "carrier"):
            return any(operands.values())
        if not isinstance(node, ast.Attribute) and not (ran and ran.kind == "cast"):
            for child, is_wide in operands.items():
                self._narrow_if(is_wide, child)
        return False

    def _spell_out(self, callee: ast.expr, argument: ast.expr) -> None:
        """A layer of torch's takes only its weights' dtype, so its function is called in its place."""
        layer = value_at(path := ast.unparse(callee), self._scope)
        homes = (
            name + rest for home, rest in _FUNCTIONAL for name, value in self._scope.items() if value is home
        )
        if (
            type(layer) not in _LAYERS
            or callee.lineno != callee.end_lineno
            or not (home := next(homes, None))
        ):
            return
        assert callee.end_col_offset
        function, *names = _LAYERS[type(layer)]
        self.edits.append((callee.lineno, callee.col_offset, callee.end_col_offset, f"{home}.{function}"))
        for name in names:
            cast = (f".{_METHODS[self._wide]}()") if (isinstance(getattr(layer, name), Tensor)) else ""
            at = argument.end_lineno or 0, argument.end_col_offset or 0, argument.end_col_offset or 0
            self.edits.append((*at, f", {path}.{name}{cast}"))

    def _is_read_wide(self, name: str, after: int) -> bool:
        later = (
            n for n, expression in self.ran.items() if expression.is_kept and getattr(n, "lineno", 0) > after
        )
        return any(
            isinstance(child, ast.Name) and child.id == name for node in later for child in ast.walk(node)
        )

    def _is_tensor(self, node: ast.expr) -> bool:
        if ran := self.ran.get(node):
            return ran.is_float
        value = value_at(ast.unparse(node), self._scope)
        return isinstance(value, Tensor) and value.is_floating_point()

    def _narrow_if(self, is_wide: bool, node: ast.expr) -> None:
        """To the dtype of a variable where there is one, so that the code still runs in any dtype."""
        if is_wide:
            paths = (name for name in (*self._widened[::-1], *self._scope) if name not in self._wide_names)
            values = ((path, value_at(path, self._scope)) for path in paths)
            dtype = getattr(torch, self._narrow)
            like = next(
                (path for path, value in values if isinstance(value, Tensor) and value.dtype == dtype), None
            )
            self._append(node, f".to({like}.dtype)" if like else f".{_METHODS[self._narrow]}()")

    def _append(self, node: ast.expr, text: str) -> None:
        assert node.end_lineno
        assert node.end_col_offset
        if not isinstance(node, _ATOMS):
            self.edits.append((node.lineno, node.col_offset, node.col_offset, "("))
            text = f"){text}"
        self.edits.append((node.end_lineno, node.end_col_offset, node.end_col_offset, text))


def _operands(node: ast.AST) -> Iterator[ast.expr]:
    """The expressions right inside it, with a method's receiver and the members of a list among them."""
    for child in ast.iter_child_nodes(node):
        is_method = isinstance(node, ast.Call) and child is node.func and isinstance(child, ast.Attribute)
        if isinstance(child, ast.expr) and not is_method and not isinstance(child, ast.List | ast.Tuple):
            yield child
        else:
            yield from _operands(child)
