"""Torch flags that code sets only where there is a GPU, as under `if torch.cuda.is_available():`.

Claiming a GPU would send that code to `.cuda()`. So the source is read, and a rerun runs just the statements
that set flags.
"""

import ast
import contextlib
import copy
import re
import sys
import sysconfig
import tokenize
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

from numerics.model.program.state import restoring_flags

_ATTRIBUTE = re.compile(
    r"(^|\.)(allow_tf32|fp32_precision|allow_\w+_reduced_precision_reduction|allow_fp16_accumulation|cudnn\.enabled)$"
)
_FUNCTIONS = ("set_float32_matmul_precision", "use_deterministic_algorithms")
_MENTION = re.compile("allow_tf32|32_(matmul_)?precision|allow_[bf]|cudnn.enabled|use_deterministic_algo")
_GPU = re.compile(r"cuda(?!\.matmul)|gpu|accelerator", re.IGNORECASE)
_SET_UP = re.compile("pytest_|setUpClass|setUpModule|setup_class|setup_module")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class _Setting:
    """A statement that is cut down to the flags it would set on a GPU."""

    code: CodeType
    module: ModuleType
    line: int
    function: str | None
    is_guarded: bool
    is_undoing: bool
    """It stands after a `yield`, as a fixture's teardown does."""


class GuardedFlags:
    def __init__(self) -> None:
        self._count, self._read = 0, set[int]()
        self._settings: list[_Setting] = []
        self._helpers: set[str] = set(_FUNCTIONS)
        self._called_at_import: set[str] = set()
        self.failed: str | None = None
        """Where a setting was, in the last rerun, that could not be run apart from the code around it."""

    def find(self, conftests: Iterable[Any]) -> None:
        """Read the modules that are new, apart from installed packages."""
        if self._count == len(sys.modules):
            return
        self._count = len(sys.modules)
        for module in (*conftests, *list(sys.modules.values())):
            if type(module) is ModuleType and id(module) not in self._read:
                self._read.add(id(module))
                file = vars(module).get("__file__") or ""
                is_ours = vars(module).get("__name__", "").startswith("numerics.")
                if file.endswith(".py") and not file.startswith(_INSTALLED) and not is_ours:
                    self._add(module, file)

    def _add(self, module: ModuleType, file: str) -> None:
        try:
            with tokenize.open(file) as stream:
                text = stream.read()
            if not _MENTION.search(text) and not any(name in text for name in self._helpers):
                return
            tree = ast.parse(text)
        except (OSError, SyntaxError, UnicodeError):  # It has changed since it was imported.
            return
        functions = [each for each in ast.walk(tree) if isinstance(each, _Function)]
        self._helpers |= {each.name for each in functions if self._only_sets_flags(each)}
        for scope in (tree, *functions):
            name = getattr(scope, "name", None)
            yields = [each.lineno for each in ast.walk(scope) if isinstance(each, ast.Yield)] if name else []
            for line, statement, is_guarded in self._cut(scope.body):
                code = compile(ast.fix_missing_locations(ast.Module([statement], [])), file, "exec")
                is_undoing = line > min(yields, default=line)
                self._settings.append(_Setting(code, module, line, name, is_guarded, is_undoing))
        for statement in tree.body:
            if isinstance(statement, ast.Expr) and (name := _called(statement)):
                self._called_at_import.add(name)

    def _only_sets_flags(self, function: _Function) -> bool:
        """A helper such as `disable_tf32`, which is safe to call."""
        body = function.body[bool(ast.get_docstring(function)) :]
        return bool(body) and all(map(self._sets_flag, body))

    def _sets_flag(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Assign):
            return all(
                isinstance(each, ast.Attribute) and _ATTRIBUTE.search(ast.unparse(each))
                for each in statement.targets
            )
        return isinstance(statement, ast.Expr) and _called(statement) in self._helpers

    def _cut(self, body: list[ast.stmt]) -> Iterator[tuple[int, ast.stmt, bool]]:
        """Each statement that sets flags: its line, what it is on a GPU, and whether it asks for one."""
        for index, statement in enumerate(body):
            if self._sets_flag(statement):
                yield statement.lineno, statement, False
            elif isinstance(statement, ast.If) and _GPU.search(ast.unparse(statement.test)):
                # After `if not torch.cuda.is_available(): return`, the rest is its `else`.
                leaves = isinstance(statement.body[-1], ast.Return)
                whole = ast.If(statement.test, statement.body, statement.orelse + body[index + 1 :] * leaves)
                for kept in self._kept([ast.copy_location(whole, statement)]):
                    yield statement.lineno, kept, True
            elif not isinstance(statement, _Function):
                for part in ("body", "orelse", "finalbody"):
                    inner = self._cut(getattr(statement, part, []))
                    yield from (each for each in inner if each[2])

    def _kept(self, body: list[ast.stmt]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for statement in body:
            if self._sets_flag(statement):
                kept.append(statement)
            elif isinstance(statement, ast.If):
                then, otherwise = self._kept(statement.body), self._kept(statement.orelse)
                if then or otherwise:
                    choice = ast.If(_on_a_gpu(statement.test), then or [ast.Pass()], otherwise)
                    kept.append(ast.copy_location(choice, statement))
            elif isinstance(statement, ast.With | ast.Try):
                kept += self._kept(statement.body)
            elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Yield):
                break
        return kept

    def _lasts(self, setting: _Setting, fixtures: Collection[str]) -> bool:
        """Whether it ran before the test, and a rerun will not come to it."""
        name = setting.function
        ran = name is None or name in fixtures or name in self._called_at_import or _SET_UP.match(name)
        return bool(ran) and not setting.is_undoing

    def _run(self, setting: _Setting, scope: dict[str, Any]) -> None:
        try:
            exec(setting.code, vars(setting.module), dict(scope))
        except Exception:
            if setting.is_guarded and not setting.is_undoing:
                self.failed = f"{setting.code.co_filename}:{setting.line}"

    @contextlib.contextmanager
    def in_force(self, fixtures: Collection[str]) -> Iterator[None]:
        """`fixtures` names the functions of the wide fixtures that are set up."""
        self.failed = None
        lasting = [each for each in self._settings if self._lasts(each, fixtures)]
        guarded = [each for each in self._settings if each.is_guarded]
        if not guarded:
            yield
            return
        lines = {(each.code.co_filename, each.line): each for each in guarded if each.function}
        functions = {each.function for each in lines.values()}

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line" and (setting := lines.get((frame.f_code.co_filename, frame.f_lineno))):
                self._run(setting, frame.f_locals)
            return trace if frame.f_code.co_name in functions else None

        before = sys.gettrace()
        with restoring_flags():
            # What came after a guarded setting may have overridden it, so that runs again too.
            first = next((index for index, each in enumerate(lasting) if each.is_guarded), len(lasting))
            for setting in lasting[first:]:
                self._run(setting, {})
            sys.settrace(trace if lines else before)
            try:
                yield
            finally:
                sys.settrace(before)


def _called(statement: ast.Expr) -> str | None:
    call = statement.value
    return ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else None


def _on_a_gpu(test: ast.expr) -> ast.expr:
    """A condition, with each question about the GPU answered as for a recent one."""
    if isinstance(test, ast.BoolOp):
        return ast.BoolOp(test.op, list(map(_on_a_gpu, test.values)))
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return ast.UnaryOp(test.op, _on_a_gpu(test.operand))
    if not _GPU.search(ast.unparse(test)):
        return copy.deepcopy(test)
    denies = isinstance(test, ast.Compare) and (
        isinstance(test.ops[0], ast.NotEq | ast.NotIn | ast.Lt)
        or (
            isinstance(test.ops[0], ast.Eq | ast.Is)
            and ast.unparse(test.comparators[0]) in ("0", "False", "None")
        )
    )
    return ast.Constant(not denies)
