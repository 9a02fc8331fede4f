"""What changed between two JSON reports: verdicts, errors, cases and versions."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from numerics._support.errors import NumericsError, counted
from numerics._support.formats.floats import FORMATS
from numerics._support.ledger import note_read
from numerics.model.program.outputs import is_returned
from numerics.reporting.documents import SCHEMAS
from numerics.reporting.text import field, number, safe, verdict

Row = Mapping[str, Any]
_KINDS = "compare", "pytest", "diagnose", "shapes"
_VERDICTS = "pass", "inconclusive", "fail"
_FACTOR = 2
"""Two sound runs seldom differ by more in their error."""
_FEW = 32
"""The error of fewer elements than this is large or small by luck."""
_RESOLVED = 4
"""A resolution is about so many times the noise."""
_SHOWN = 50


@dataclass(frozen=True)
class Change:
    """One case that is not as it was."""

    case: str
    backend: str
    dtype: str
    module: str | None
    kind: str
    """`verdict`, `error`, `vanished` or `new`."""
    old: str | float | None
    new: str | float | None
    """Verdicts, or for `error` relative L2 errors."""
    fails: bool
    reason: str

    @property
    def title(self) -> str:
        return f"{' '.join(filter(None, (self.case, self.module)))} on {self.backend}, {self.dtype}"


@dataclass(frozen=True)
class Difference:
    """What `numerics diff` found. Changes that fail come first."""

    verdict: str
    changes: tuple[Change, ...]
    versions: Mapping[str, Mapping[str, str | None]]
    """The `old` and the `new` version of each package in which the reports differ."""
    unchanged: int
    notes: tuple[str, ...]


def read_report(path: Path) -> Row:
    note_read(path)
    remedy = "Give a file that compare's --json or pytest's --numerics-json wrote."
    try:
        report = json.loads(path.read_bytes())
        if report["kind"] not in _KINDS:
            raise NumericsError(f"{path} is a report of {report['kind']}, which holds no errors. {remedy}")
        if report["schema"] > SCHEMAS[report["kind"]]:
            raise NumericsError(f"{path} is from a later release. Upgrade torch-numerics to read it.")
        for row in _by_case(report).values():
            _VERDICTS.index(row["verdict"]), dict(report["versions"]), list(_moves(row, row))
            _checked(row), row["reason"]
    except OSError as error:
        raise NumericsError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise NumericsError(f"{path} is not a whole JSON report. {remedy}") from None
    return report


def difference(old: Row, new: Row) -> Difference:
    before, after = _by_case(old), _by_case(new)
    if not before:
        raise NumericsError(
            "the old report holds no results to compare. Give one of a run that checked some."
        )
    is_reseeded = old.get("seed") != new.get("seed")
    changes = [
        Change(key[0], key[1], key[2], key[3], *found)
        for key in {**before, **after}
        if (found := _change(before.get(key), after.get(key), is_reseeded))
    ]
    versions = {
        name: {"old": old["versions"].get(name), "new": new["versions"].get(name)}
        for name in sorted({*old["versions"], *new["versions"]})
        if old["versions"].get(name) != new["versions"].get(name)
    }
    notes = [
        f"the {key} was {old.get(key)}, and is now {new.get(key)}."
        for key in ("seed", "policy")
        if old.get(key) != new.get(key)
    ]
    stopped = [name for name, report in (("old", old), ("new", new)) if report.get("interrupted")]
    notes += [f"the {name} run was stopped before it had checked everything." for name in stopped]
    if still := sum(
        is_against(row) and is_against(before[key]) for key, row in after.items() if key in before
    ):
        notes.append(f"{counted(still, 'case')} passed in neither report.")
    return Difference(
        "fail" if any(change.fails for change in changes) else "inconclusive" if stopped else "pass",
        tuple(sorted(changes, key=lambda change: not change.fails)),
        versions,
        len({**before, **after}) - len(changes),
        tuple(notes),
    )


def _by_case(report: Row) -> dict[tuple[Any, ...], Row]:
    rows, counts = {}, Counter[tuple[Any, ...]]()
    for row in report["results"]:
        key = row["case"], label_of(row), row["dtype"], row.get("module")
        counts[key] += 1
        rows[(*key, counts[key])] = row
    return rows


def label_of(row: Row) -> str:
    """A result's backend, with the file that ran on it."""
    file, backend = row.get("candidate"), row["backend"]
    return f"{file} on {backend}" if file and not backend.startswith(file) else str(backend)


def is_against(row: Row) -> bool:
    """Whether a result fails its run. A known or an excused failure does not, and an unexpected pass does."""
    is_spared = row.get("known_failure") or row.get("excused")
    return bool(row.get("mismatch")) or not (row["verdict"] == "pass" or is_spared)


def _change(old: Row | None, new: Row | None, is_reseeded: bool) -> tuple[str, Any, Any, bool, str] | None:
    was, now = (row and row["verdict"] for row in (old, new))
    if new is None:
        return "vanished", was, now, True, "it was not checked"
    why = f": {new['reason']}" if new["reason"] else ""
    if old is None:
        return "new", was, now, is_against(new), f"{now}{why}"
    # A failure that was not checked again has not been mended.
    if now == "pass" and (lost := _lost(old, new)):
        return "vanished", was, now, True, f"it passes, but {lost}"
    if was != now:
        return "verdict", was, now, now != "pass", f"{was} became {now}{why}"
    for name, first, second, noise in _moves(old, new, is_reseeded):
        if math.isfinite(first) != math.isfinite(second) or (
            abs(second - first) > noise
            and (max(first, second) > _FACTOR * min(first, second) or (now == "fail" and not is_reseeded))
        ):
            words = (
                f"the relative L2{f' of {name}' * bool(name)} went from {number(first)} to {number(second)}"
            )
            return (
                "error",
                first,
                second,
                True,
                words + f", and its noise is {number(noise)}" * math.isfinite(noise),
            )
    return None


def _outputs(row: Row) -> dict[str, Row]:
    return {output["name"]: output for output in row.get("outputs") or ()}


def _checked(row: Row) -> dict[str, int]:
    """How many of each thing a result judged."""
    counts = {"samples": len(row.get("samples") or ()), "decoding steps": len(row.get("decoding") or ())}
    return counts | {"metrics": len(row.get("metrics") or ())}


def _lost(old: Row, new: Row) -> str | None:
    """What the old result judged and the new one, which passes, did not."""
    passed = old["verdict"] == "pass"
    # A failure may list more, such as a write that should not have been made.
    if names := [name for name in _outputs(old).keys() - _outputs(new).keys() if passed or is_returned(name)]:
        return f"its {min(names)} was not checked"
    for things, count in _checked(old).items():
        if (left := _checked(new)[things]) < count:
            return f"its {things} went from {count:,} to {left:,}"
    if old.get("explored") and not new.get("explored"):
        return "it was not explored"
    was, now = ({claim["item"] for claim in row.get("unchecked") or ()} for row in (old, new))
    return f"{min(now - was)} is now waived" if passed and now - was else None


def _moves(old: Row, new: Row, is_reseeded: bool = False) -> Iterator[tuple[str, float, float, float]]:
    """The two errors and the noise of each output, of each sample, and of the whole."""
    least = FORMATS[old["dtype"]].roundoff if old["dtype"] in FORMATS else 0.0
    noises = [0.0]
    for name, was in _outputs(old).items():
        if (now := _outputs(new).get(name)) and was["measurement"] and now["measurement"]:
            share = 1 if was["measurement"]["elements"] < _FEW else _RESOLVED
            known = float(was.get("baseline_relative_l2") or 0), float(was.get("resolution") or 0) / share
            is_luck = is_reseeded and share == 1
            noises.append(math.inf if is_luck else max(filter(math.isfinite, known), default=0.0) or least)
            yield (
                name,
                float(was["measurement"]["relative_l2"]),
                float(now["measurement"]["relative_l2"]),
                noises[-1],
            )
    yield "", float(old["relative_l2"]), float(new["relative_l2"]), max(noises) or least
    for was, now in zip(old.get("samples") or (), new.get("samples") or (), strict=False):
        yield was["name"], float(was["relative_l2"]), float(now["relative_l2"]), max(noises) or least


def summary_of(found: Difference) -> str:
    return f"{counted(len(found.changes), 'case')} changed, and {found.unchanged:,} did not"


def versions_of(found: Difference) -> str:
    moved = (
        f"{name} {pair['old'] or '(not named)'} to {pair['new'] or '(not named)'}"
        for name, pair in found.versions.items()
    )
    return ", ".join(moved) or "the same, of those that the reports name"


def difference_lines(found: Difference) -> list[Text]:
    lines = [verdict(found.verdict) + safe(f": {summary_of(found)}")]
    lines += [field("versions", versions_of(found))]
    lines += [field("note", note) for note in found.notes]
    for change in found.changes[:_SHOWN]:
        lines += [
            Text(),
            safe(change.title, "bold red" if change.fails else "bold"),
            field(change.kind, change.reason),
        ]
    if len(found.changes) > _SHOWN:
        lines.append(safe(f"and {len(found.changes) - _SHOWN:,} more, listed by --json"))
    return lines
