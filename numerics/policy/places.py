"""The line on which a table or key stands. TOML parsers do not keep it."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from numerics._support.errors import NumericsError
from numerics._support.formats.floats import float_name
from numerics.policy.schema import fold_key

_HEADER = re.compile(r"\s*+(\[\[?)([\w.\s\"'-]++)\]\]?\s*+(#.*)?$")
_KEY = re.compile(r"([\w.\s\"'-]++)=")

Place = tuple[str | int, ...]


@functools.lru_cache(maxsize=1024)
def _part(word: str | int) -> str | int:
    if isinstance(word, int):
        return word
    key = fold_key(word.strip().strip("\"'"))
    try:
        return float_name(key)
    except NumericsError:
        return key


class Places:
    """An index of one file's headers and keys."""

    def __init__(self, text: str) -> None:
        self._lines: dict[Place, int] = {}
        table: Place = ()
        seen: Counter[Place] = Counter()
        in_string = False
        for number, line in enumerate(text.split("\n"), start=1):
            if not in_string and (header := _HEADER.match(line)):
                table = tuple(map(_part, header[2].split(".")))
                self._lines.setdefault(table[:1], number)
                if header[1] == "[[":
                    seen[table] += 1
                    table = (*table, seen[table] - 1)
                self._lines[table] = number
            elif not in_string and (key := _KEY.match(line)):
                self._lines.setdefault((*table, *map(_part, key[1].split("."))), number)
            in_string ^= (line.count('"""') + line.count("'''")) % 2 == 1

    def line(self, place: Sequence[str | int]) -> int:
        """The line of `place`, or of the nearest table around it."""
        parts = tuple(map(_part, place))
        while parts and parts not in self._lines:
            parts = parts[:-1]
        return self._lines.get(parts, 1)


def describe(place: Sequence[str | int]) -> str:
    """`rule 2` or `[gate.float16]`, for the table that holds `place`."""
    if len(place) > 1 and isinstance(place[1], int):
        return f"{place[0]} {place[1] + 1}"
    if len(place) > 2 and isinstance(place[2], int) and place[1] == "suppress":
        return f"suppression {place[2] + 1}"
    depth = 2 if len(place) > 2 and place[0] in ("gate", "lint") else 1
    return f"[{'.'.join(map(str, place[:depth]))}]" if len(place) > depth else "top level"
