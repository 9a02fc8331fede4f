"""A diff that does what a small fix does. It is offered only once the edited code has met the gate."""

import difflib
import inspect
import linecache
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from numerics._support.errors import TargetError
from numerics._support.formats.precision import Precision
from numerics.comparison.check import check
from numerics.comparison.reference import NoReferenceError, Reference
from numerics.diagnosis.deploy.editing.casts import with_casts
from numerics.diagnosis.deploy.editing.expressions import ExpressionWatcher
from numerics.diagnosis.deploy.in_eager import eager_outcome
from numerics.diagnosis.search.plans import EAGER, FixRule, Plan
from numerics.model.capture.capture import CaptureError, capture
from numerics.model.capture.copier import Copier, global_names
from numerics.model.capture.eager import run_eagerly
from numerics.model.casts.kept_ops import is_cast
from numerics.model.program.nodes import info, is_op
from numerics.model.target import Target
from numerics.reference.judge.records import PASS
from numerics.runners.backends.cpu import Cpu
from numerics.runners.runner import Runner

_MOST_LINES = 6


def source_change(plan: Plan, reference: Reference, runner: Runner) -> str | None:
    """None unless the plan keeps single ops wide, on a few lines of the user's own code."""
    source, actions = reference.source, {rule.action for rule in plan}
    if len(actions) != 1 or EAGER in actions or not all(rule.op for rule in plan) or source.has_autocast:
        return None
    (wide,), ops = actions, [node for node in source.narrowed.nodes if is_op(node) and not is_cast(node)]
    lines = {(info(node).file, info(node).line) for node in ops if FixRule.of(node, wide) in plan}
    if len(lines) > _MOST_LINES or not all(file and "site-packages" not in file for file, _ in lines):
        return None
    runner.progress("trying the fix in the source")
    try:
        with ExpressionWatcher(lines) as watcher:
            run_eagerly(source.target, source.seed, Precision(source.dtype))
        if not watcher.mark(ops, lambda node: FixRule.of(node, wide) in plan):
            return None
        diff, codes = list[str](), dict[CodeType, CodeType]()
        for file in sorted({code.co_filename for code in watcher.found}):
            own, before = [e for e in watcher.found if e.co_filename == file], linecache.getlines(file)
            after = with_casts(before, [watcher.found[value] for value in own], source.dtype, wide)
            whole = compile("".join(after), file, "exec", dont_inherit=True)
            codes |= {old: new for old in own for new in _inside(whole) if _outline(new) == _outline(old)}
            name = file.removeprefix(os.getcwd() + os.sep)
            diff += difflib.unified_diff(before, after, name, name, n=2)
        edited = replace(source.target, model=_EditedCopy(codes).of(source.target.model))
        return "".join(diff) if diff and _passes(edited, reference, runner) else None
    except (TargetError, CaptureError, NoReferenceError, SyntaxError):
        return None


def _inside(code: CodeType) -> Iterator[CodeType]:
    for const in code.co_consts:
        if isinstance(const, CodeType):
            yield const
            yield from _inside(const)


def _outline(code: CodeType) -> object:
    return code.co_qualname, code.co_firstlineno, code.co_freevars, code.co_varnames[: code.co_argcount]


class _EditedCopy:
    """Makes a copy of a model that runs edited code. The user's functions and classes are not touched."""

    def __init__(self, codes: Mapping[CodeType, CodeType]) -> None:
        self._codes = codes
        self._functions: dict[FunctionType, FunctionType] = {}

    def of(self, model: Any) -> Any:
        copier = Copier(share=[nn.Parameter])
        own = copier.model(model)
        for module in {inner for outer in copier.modules.values() for inner in outer.modules()}:
            kind = type(module)
            methods = {
                name: self._edited(inspect.getattr_static(kind, name))
                for name in dir(kind)
                if name != "__init__"
            }
            changed = {
                name: new for name, new in methods.items() if new is not inspect.getattr_static(kind, name)
            }
            module.__class__ = type(kind.__name__, (kind,), changed) if changed else kind
            vars(module).update({name: self._edited(value) for name, value in vars(module).items()})
        return self._edited(own)

    def _edited(self, value: Any) -> Any:
        """A function with its edited code, over the edited functions that it refers to."""
        if isinstance(value, staticmethod) and (inner := self._edited(value.__func__)) is not value.__func__:
            return staticmethod(inner)
        if not isinstance(value, FunctionType) or (value.__module__ or "").startswith("torch.nn"):
            return value
        if value not in self._functions:
            self._functions[value] = value  # A function that calls itself ends the search here.
            self._functions[value] = self._rebuilt(value)
        return self._functions[value]

    def _rebuilt(self, function: FunctionType) -> FunctionType:
        code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
        held = {
            name: cell.cell_contents
            for name, cell in zip(code.co_freevars, cells, strict=True)
            if cell != CellType()
        }
        names = [
            name for name in global_names(code) if name in scope and "site-packages" not in code.co_filename
        ]
        named = {name: new for name in names if (new := self._edited(scope[name])) is not scope[name]}
        closed = {name: new for name, old in held.items() if (new := self._edited(old)) is not old}
        if code not in self._codes and not (named or closed):
            return function
        closure = tuple(
            CellType(closed[name]) if name in closed else cell
            for name, cell in zip(code.co_freevars, cells, strict=True)
        )
        edited = FunctionType(
            self._codes.get(code, code), scope | named, None, function.__defaults__, closure
        )
        edited.__kwdefaults__ = function.__kwdefaults__
        return edited


def _passes(edited: Target, reference: Reference, runner: Runner) -> bool:
    """Against the truth of the code as it was."""
    source, precision = reference.source, Precision(reference.source.dtype)
    unmended = reference.prepared_for(runner).expectation
    if type(runner.backend) is Cpu:
        return eager_outcome(edited, precision, unmended).passed
    program = capture(edited, precision, source.seed, traced=bool(source.rejection))
    expectation = reference.expectation(program, runner.policy, unmended.backend)
    return check(expectation, replace(runner, captured=True)).result.verdict == PASS
