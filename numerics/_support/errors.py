"""The errors that bad input raises, and the wording they share."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

MEMORY_REMEDY = "Use smaller inputs, check one submodule at a time, or use a machine with more memory"
_NO_MEMORY = re.compile(r"(?i)out ?of ?memory|not enough memory|bad_alloc|(can't|cannot|failed to) allocate")


class NumericsError(Exception):
    """Bad input or usage. The message names the cause and the remedy."""


class PolicyError(NumericsError):
    """A policy that cannot be read or understood."""


class TargetError(NumericsError):
    """A model or its inputs that cannot be loaded or called."""


class OpError(RuntimeError):
    """An op of a program refused its arguments. The exception that it raised is the cause."""


def call_op(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call an op, and raise whatever it raises as `OpError`. A bug of ours then keeps its own type."""
    try:
        return op(*args, **kwargs)
    except OpError:
        raise
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError, ArithmeticError) as error:
        raise OpError(str(error)) from error


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The valid spelling closest to `word`, if any is close."""
    matches = difflib.get_close_matches(word.lower(), sorted(choices), n=1, cutoff=0.6)
    return matches[0] if matches else None


def unknown(what: str, word: str, choices: Iterable[str]) -> str:
    """Say that `word` is no valid `what`, with the nearest spelling and, if few, all of them."""
    valid = sorted(choices)
    message = f'unknown {what} "{word}".'
    if match := nearest(word, valid):
        message += f' Did you mean "{match}"?'
    if len(valid) <= 40:
        message += f" Valid: {', '.join(valid)}."
    return message


def _root_of(error: BaseException) -> BaseException:
    for _ in range(20):
        error = error.__cause__ or error
    return error


def is_out_of_memory(error: BaseException) -> bool:
    root = _root_of(error)
    if isinstance(root, NumericsError):  # It is worded already.
        return False
    return isinstance(root, MemoryError) or bool(_NO_MEMORY.search(f"{type(root).__name__} {root}"))


def summarize(error: BaseException, limit: int = 400) -> str:
    """A foreign exception on one line, with the exception at the root of its chain."""

    def line(cause: BaseException) -> str:
        text = " ".join(str(cause).split())
        return f"{type(cause).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}".removesuffix(
            ": "
        )

    error = (error.__cause__ or error) if isinstance(error, OpError) else error
    root = _root_of(error)
    if is_out_of_memory(root):
        asked = re.search(r"(?i)allocate ([\d.]+ (?:bytes|.iB))", str(root))
        return f"out of memory{f', asking for {asked[1]}' if asked else ''}. {MEMORY_REMEDY}"
    if root is error or str(root)[:60] in str(error)[:limit]:
        return line(error)
    return f"{line(root)} (raised as {type(error).__name__})"


def counted(count: int, noun: str) -> str:
    """`1 op` or `2 ops`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
