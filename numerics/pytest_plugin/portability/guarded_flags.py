"""Precision flags that code sets only where there is a GPU, as under `if torch.cuda.is_available():`.

Such a line does not run here, so the simulation cannot know the flags that a GPU run would have.
"""

import ast
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from torch import nn

_FLAG = re.compile(r"allow_tf32|32_(matmul_)?precision|allow_(bf|fp)16|cudnn\W+enabled")
_EXACT = re.compile(r"""\bFalse\b|["'](highest|ieee)["']""")
_GPU = re.compile(r"cuda(?!\.matmul)|gpu|accelerator", re.IGNORECASE)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True)
class GuardedFlag:
    """One such line."""

    place: str
    only_tightens: bool
    """Whether it plainly turns reduced precision off, which cannot make a passing test fail."""
    owner: str | None
    """The test or fixture that holds it. None where any test may depend on it."""


class GuardedFlags:
    """Those of the project's own modules. Installed packages are not read."""

    def __init__(self) -> None:
        self._count, self._files = 0, set[str]()
        self._helpers: dict[str, bool] = {}
        """The functions that set flags, each with whether it only tightens them."""
        self._found: list[tuple[str, GuardedFlag]] = []

    def of(self, item: pytest.Item) -> GuardedFlag | None:
        """The one that matters most to a test."""
        if self._count != len(sys.modules):
            self._count = len(sys.modules)
            self._read([*item.config.pluginmanager.get_plugins(), *sys.modules.values()])
        fixtures, test = (
            getattr(item, "fixturenames", ()),
            (str(item.path), getattr(item, "originalname", "")),
        )
        reaching = (
            flag
            for file, flag in self._found
            if flag.owner in (None, *fixtures) or (file, flag.owner) == test
        )
        return min(reaching, key=lambda flag: flag.only_tightens, default=None)

    def _read(self, modules: Iterable[Any]) -> None:
        named = (vars(module).get("__file__") or "" for module in modules if type(module) is ModuleType)
        ours = str(Path(__file__).parents[2]) + os.sep
        files = sorted(
            {file for file in named if file.endswith(".py") and not file.startswith((*_INSTALLED, ours))}
            - self._files
        )
        self._files.update(files)
        texts = {file: "".join(linecache.getlines(file)) for file in files}
        for text in filter(_FLAG.search, texts.values()):
            for scope in _scopes(text):
                if (
                    isinstance(scope, ast.FunctionDef)
                    and not _owner(scope)
                    and not hasattr(nn.Module, scope.name)  # Most calls of `to` are of another.
                    and (lines := _settings(scope.body))
                ):
                    self._helpers[scope.name] = all(_EXACT.search(ast.unparse(line)) for line in lines)
        for file, text in texts.items():
            if _GPU.search(text) and (_FLAG.search(text) or any(name in text for name in self._helpers)):
                self._found += [
                    (file, flag) for scope in _scopes(text) for flag in self._guarded(scope, file)
                ]

    def _guarded(self, scope: ast.Module | ast.FunctionDef, file: str) -> Iterator[GuardedFlag]:
        for guard in (node for node in _statements(scope.body) if isinstance(node, ast.If)):
            if not _GPU.search(ast.unparse(guard.test)):
                continue
            leaves = any(isinstance(node, ast.Return) for node in guard.body)
            later = [node for node in scope.body if node.lineno > guard.lineno] if leaves else []
            for node in _statements([*guard.body, *guard.orelse, *later]):
                text = "" if hasattr(node, "body") else ast.unparse(node)
                helper = next((name for name in self._helpers if re.search(rf"\b{name}\(", text)), None)
                if helper or _FLAG.search(text):
                    only_tightens = self._helpers[helper] if helper else bool(_EXACT.search(text))
                    yield GuardedFlag(f"{file}:{node.lineno}", only_tightens, _owner(scope))


def _scopes(text: str) -> list[ast.Module | ast.FunctionDef]:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # It has changed since it was imported.
        return []
    return [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))]


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """These and those inside them, apart from the ones of inner functions."""
    for node in body:
        if isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef):
            yield node
            yield from _statements(ast.iter_child_nodes(node))


def _settings(body: Iterable[ast.AST]) -> list[ast.stmt]:
    return [
        node for node in _statements(body) if not hasattr(node, "body") and _FLAG.search(ast.unparse(node))
    ]


def _owner(scope: ast.Module | ast.FunctionDef) -> str | None:
    if isinstance(scope, ast.Module):
        return None
    is_fixture = any("fixture" in ast.unparse(decorator) for decorator in scope.decorator_list)
    return scope.name if is_fixture or scope.name.startswith("test") else None
