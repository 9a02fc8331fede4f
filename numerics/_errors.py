"""The errors that bad input raises, and the wording they share."""

import difflib
from collections.abc import Iterable


class NumericsError(Exception):
    """Bad input or usage. The message names the cause and the remedy."""


class PolicyError(NumericsError):
    """A policy that cannot be read or understood."""


class TargetError(NumericsError):
    """A model or its inputs that cannot be loaded or called."""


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


def summarize(error: BaseException, limit: int = 400) -> str:
    """A foreign exception on one line, with the exception at the root of its chain."""

    def line(cause: BaseException) -> str:
        text = " ".join(str(cause).split())
        return f"{type(cause).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}".removesuffix(
            ": "
        )

    root = error
    for _ in range(20):
        root = root.__cause__ or root
    if root is error or str(root)[:60] in str(error)[:limit]:
        return line(error)
    return f"{line(root)} (raised as {type(error).__name__})"
