"""A diff that does what a small fix does. It is offered only once the edited code has met the gate."""

import contextlib
import difflib
import gc
import inspect
import linecache
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

from numerics._support.errors import TargetError
from numerics._support.formats.precision import Precision
from numerics.comparison.check import check
from numerics.comparison.reference import NoReferenceError, Subject
from numerics.diagnosis.deploy.editing.casts import with_casts
from numerics.diagnosis.deploy.editing.expressions import ExpressionWatcher, value_at
from numerics.diagnosis.deploy.in_eager import eager_outcome
from numerics.diagnosis.search.plans import EAGER, Mend, Plan
from numerics.model.capture.capture import CaptureError, capture
from numerics.model.capture.eager import run_eagerly
from numerics.model.casts.kept_ops import is_cast
from numerics.model.program.nodes import info, is_op
from numerics.reference.judge.records import PASS
from numerics.runners.backends.cpu import Cpu
from numerics.runners.runner import Executor

_MOST_LINES = 6


def source_change(plan: Plan, subject: Subject, executor: Executor) -> str | None:
    """None unless the plan keeps single ops wide, on a few lines of the user's own code."""
    source, actions = subject.source, {each.action for each in plan}
    if len(actions) != 1 or EAGER in actions or not all(each.op for each in plan) or source.has_autocast:
        return None
    (wide,), ops = actions, [node for node in source.narrowed.nodes if is_op(node) and not is_cast(node)]
    lines = {(info(node).file, info(node).line) for node in ops if Mend.of(node, wide) in plan}
    if len(lines) > _MOST_LINES or not all(file and "site-packages" not in file for file, _ in lines):
        return None
    executor.progress("trying the fix in the source")
    try:
        with ExpressionWatcher(lines) as watcher:
            run_eagerly(source.call, source.seed, Precision(source.dtype))
        if not watcher.mark(ops, lambda node: Mend.of(node, wide) in plan):
            return None
        diff, codes = list[str](), dict[CodeType, CodeType]()
        for file in sorted({code.co_filename for code in watcher.found}):
            own, before = [e for e in watcher.found if e.co_filename == file], linecache.getlines(file)
            after = with_casts(before, [watcher.found[each] for each in own], source.dtype, wide)
            whole = compile("".join(after), file, "exec", dont_inherit=True)
            codes |= {old: new for old in own for new in _inside(whole) if _outline(new) == _outline(old)}
            name = file.removeprefix(os.getcwd() + os.sep)
            diff += difflib.unified_diff(before, after, name, name, n=2)
        with _running(codes, watcher.homes):
            return "".join(diff) if diff and _passes(subject, executor) else None
    except (TargetError, CaptureError, NoReferenceError, SyntaxError):
        return None


def _inside(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _inside(each)


def _outline(code: CodeType) -> object:
    return code.co_qualname, code.co_firstlineno, code.co_freevars, code.co_varnames[: code.co_argcount]


@contextlib.contextmanager
def _running(
    codes: Mapping[CodeType, CodeType], homes: Mapping[CodeType, Mapping[str, Any]]
) -> Iterator[None]:
    """Have the user's functions run the edited code for a while. Their files are not touched."""
    # The collector knows the local ones, and has lost sight of those that were there when it was frozen.
    owners = [
        *gc.get_referrers(*codes),
        *(inspect.unwrap(value_at(each.co_qualname, homes[each])) for each in codes),
    ]
    functions = {each: each.__code__ for each in owners if isinstance(each, FunctionType)}
    try:
        for function, old in functions.items():
            function.__code__ = codes.get(old, old)
        yield
    finally:
        for function, old in functions.items():
            function.__code__ = old


def _passes(subject: Subject, executor: Executor) -> bool:
    """Against the truth of the code as it was."""
    source, precision = subject.source, Precision(subject.source.dtype)
    unmended = subject.prepared_for(executor)[1]
    if type(executor.backend) is Cpu:
        return eager_outcome(source.call, precision, unmended).passed
    program = capture(source.call, precision, source.seed, traced=bool(source.rejection))
    expectation = subject.expectation(program, executor.policy, unmended.backend)
    return check(expectation, replace(executor, captured=True)).result.verdict == PASS
