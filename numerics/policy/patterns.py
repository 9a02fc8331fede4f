"""Names that show what a set of wildcard patterns can tell apart.

Every name that two patterns share is one of a few most general ones with its wildcards filled in. A
general name matches no pattern that its instances do not, so trying those stands for trying all.
"""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable

_TOKEN = re.compile(r"\[!?\]?[^\]]*\]|\*+|.", re.DOTALL)
_ANY_TEXT, _ANY_LETTER = "\0", "\1"
_UNUSED = "\N{REPLACEMENT CHARACTER}"
_MOST_NAMES, _MOST_LETTERS = 2_000, 300


class TooIntricateError(Exception):
    """The patterns overlap in too many ways to try each."""


def telling_names(changed: Collection[str], others: Collection[str]) -> set[str]:
    """General names for each pattern, and for each pair of patterns of which one is in `changed`."""
    forms = {pattern: _forms(pattern) for pattern in (*changed, *others)}
    open_forms = {form for group in forms.values() for form in group if _is_open(form)}
    changed_forms = {form for pattern in changed for form in forms[pattern]}
    general = {form for group in forms.values() for form in group}
    # A name without wildcards is all that it can share with another pattern, and is already there.
    starts = {form: re.split(f"[{_ANY_TEXT}{_ANY_LETTER}]", form)[0] for form in open_forms}
    for first, second in itertools.product(changed_forms & open_forms, open_forms):
        if first != second and (first.startswith(starts[second]) or second.startswith(starts[first])):
            general |= _shared(first, second)
    longest = max((form.count(_ANY_LETTER) for form in open_forms), default=0)
    fills = [_UNUSED * size for size in ([longest + 1, 0, 1] if longest else [1])]
    names = {
        form.replace(_ANY_LETTER, _UNUSED).replace(_ANY_TEXT, fill) for form in general for fill in fills
    }
    return names | set(forms)


def _is_open(form: str) -> bool:
    return _ANY_TEXT in form or _ANY_LETTER in form


def _forms(pattern: str) -> list[str]:
    """The pattern with each `[...]` spelled out."""
    choices = [list(_letters(token)) for token in _TOKEN.findall(pattern)]
    if math.prod(map(len, choices)) > _MOST_NAMES:
        raise TooIntricateError
    return ["".join(letters) for letters in itertools.product(*choices)]


def _letters(token: str) -> Iterable[str]:
    if len(token) < 3 or token[0] != "[":
        return [_ANY_TEXT if token[0] == "*" else _ANY_LETTER] if token[0] in "*?" else [token]
    listed = token[1:-1].removeprefix("!")
    ranges = [range(ord(low), ord(high or low) + 1) for low, high in re.findall(r"(.)(?:-(.))?", listed)]
    return [*map(chr, itertools.chain(*ranges)), *_ANY_LETTER * (token[1] == "!")]


def _shared(first: str, second: str) -> frozenset[str]:
    if len(first) + len(second) > _MOST_LETTERS:
        raise TooIntricateError

    @functools.cache
    def rest(i: int, j: int) -> frozenset[str]:
        ours, theirs = first[i : i + 1], second[j : j + 1]
        if ours == theirs == _ANY_TEXT:
            found = {ours + tail.lstrip(_ANY_TEXT) for tail in rest(i + 1, j) | rest(i, j + 1)}
        elif ours == _ANY_TEXT:
            found = {*rest(i + 1, j), *(theirs + tail for tail in (rest(i, j + 1) if theirs else ()))}
        elif theirs == _ANY_TEXT:
            found = {*rest(i, j + 1), *(ours + tail for tail in (rest(i + 1, j) if ours else ()))}
        elif ours and theirs and (ours == theirs or _ANY_LETTER in (ours, theirs)):
            found = {(theirs if ours == _ANY_LETTER else ours) + tail for tail in rest(i + 1, j + 1)}
        else:
            found = set() if ours or theirs else {""}
        if len(found) > _MOST_NAMES:
            raise TooIntricateError
        return frozenset(found)

    return rest(0, 0)
