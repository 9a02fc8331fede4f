"""The pieces that every terminal view is made of. Users' text is never read as markup."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_WORKFLOW_COMMAND = re.compile(r"(?m)(^\s*:(?=:)|#(?=#\[))(.)")
"""GitHub Actions would obey a line that starts with `::`, or that holds `##[`."""
_STYLES = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}


class _Console(Console):
    """Goes on when its reader leaves, as `head` does, so that files are written and the status is true."""

    def on_broken_pipe(self) -> None:
        with contextlib.suppress(SystemExit):
            super().on_broken_pipe()


def console(stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def safe(text: object, style: str = "") -> Text:
    printable = _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text))
    return Text(_WORKFLOW_COMMAND.sub(r"\1\\\2", printable), style)


def verdict(word: str) -> Text:
    return Text(word, _STYLES.get(word, ""))


def field(label: str, value: object) -> Text:
    """An indented line of a report."""
    return Text.assemble((f"  {label:<9} ", "dim"), safe(value))


def left_out(count: int, what: str) -> list[Text]:
    """The line that ends a list which was cut short, if it was."""
    return [field("", f"and {count} more {what}, listed by --json")] if count > 0 else []


def number(value: float, digits: int = 3) -> str:
    return f"{value:.{digits}g}"


def percent(share: float) -> str:
    if not math.isfinite(share):
        return str(share)
    return f"{share:.0%}" if share < 10 else f"{share:,.0f}x" if share < 1e6 else f"{share:.1e}x"


def source(file: str | None, line: int | None) -> str:
    """`file:line`, shortened to what the reader needs to find it."""
    if file is None:
        return ""
    return f"{file.rpartition('site-packages' + os.sep)[2].removeprefix(os.getcwd() + os.sep)}:{line}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: int = 0) -> list[Text]:
    """Aligned columns, which are never cut to fit the window."""
    cells = [[Text(title, "dim") for title in header]]
    cells += [[cell if isinstance(cell, Text) else safe(cell) for cell in row] for row in rows]
    widths = [max(row[column].cell_len for row in cells) for column in range(len(header))]
    lines = []
    for row in cells:
        padded = (cell + " " * (width - cell.cell_len) for cell, width in zip(row, widths, strict=True))
        lines.append(Text(" " * indent) + Text("  ").join(padded))
        lines[-1].rstrip()
    return lines


def as_plain(lines: Iterable[Text]) -> str:
    return "\n".join(line.plain for line in lines)
