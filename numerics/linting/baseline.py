"""Fingerprints, and the file of findings that a team has accepted for now."""

import hashlib
import json
import linecache
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from numerics._support.errors import NumericsError
from numerics._support.files import decode
from numerics._support.output_kinds import BASELINE
from numerics._support.outputs import write_output
from numerics.linting.records import MODEL, Finding
from numerics.policy.catalog.lint_rules import SEVERITIES

_KIND, _SCHEMA = "lint-baseline", 1
_KEPT = ("fingerprint", "target", "rule", "severity", "op", "module")
_REMEDY = "Write one with --write-baseline."


def stable_name(target: str) -> str:
    """The target as it is named from the root of its project, wherever that is and however it was spelled."""
    location, colon, factory = target.rpartition(":") if ".py:" in target else (target, "", "")
    path = Path(location).absolute()
    if not path.is_file():
        return target
    path = path.parent.resolve() / path.name
    roots = (
        parent
        for parent in path.parents
        if (parent / "pyproject.toml").exists() or (parent / ".git").exists()
    )
    root = next(roots, Path.cwd() if Path.cwd() in path.parents else path.parent)
    return path.relative_to(root).as_posix() + colon + factory


class Fingerprints:
    """A fingerprint leaves out line numbers, node names, sizes and the message."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._names: dict[str, str] = {}
        linecache.checkcache()

    def next(self, finding: Finding, reference: str, from_source: bool) -> str:
        """The text of the line counts only `from_source`: a saved graph may outlive its source."""
        if finding.target not in self._names:
            self._names[finding.target] = stable_name(finding.target)
        has_line = from_source and finding.file and finding.line
        line = linecache.getline(str(finding.file), finding.line or 0) if has_line else ""
        where = self._names[finding.target], None if finding.introduced_by == MODEL else finding.backend
        what = finding.rule, finding.source_op or finding.op, finding.dtype, finding.module, reference
        facts = json.dumps([*where, *what, "".join(line.partition("#")[0].split())])
        self._seen[facts] += 1
        return hashlib.sha256(f"{facts}{self._seen[facts]}".encode()).hexdigest()[:20]


@dataclass(frozen=True)
class AcceptedFindings:
    """The contents of a lint baseline."""

    entries: dict[str, tuple[str, str]]
    """The target and the severity of each fingerprint."""

    def holds(self, finding: Finding) -> bool:
        """A finding that has grown more severe is new."""
        _, severity = self.entries.get(finding.fingerprint, ("", "off"))
        return SEVERITIES.index(severity) >= SEVERITIES.index(finding.severity)

    def gone(self, targets: Iterable[str], findings: Iterable[Finding]) -> int:
        names, present = set(map(stable_name, targets)), {finding.fingerprint for finding in findings}
        return sum(target in names and key not in present for key, (target, _) in self.entries.items())


def read_baseline(path: Path) -> AcceptedFindings:
    """The JSON report of a lint serves as well."""
    try:
        document = json.loads(decode(path.read_bytes()))
    except OSError as error:
        raise NumericsError(f"{path}: cannot be read ({error.strerror}). {_REMEDY}") from None
    except (ValueError, RecursionError) as error:
        raise NumericsError(f"{path}: not valid JSON ({error}). {_REMEDY}") from None
    if not isinstance(document, dict) or document.get("kind") not in (_KIND, "lint"):
        raise NumericsError(f"{path} is not a lint baseline. {_REMEDY}")
    if document.get("schema") != _SCHEMA:
        raise NumericsError(
            f"{path} has schema {document.get('schema')!r}, and this release reads {_SCHEMA}. {_REMEDY}"
        )
    try:
        rows = [*document["findings"], *document.get("baselined", ())]
        names = {target: stable_name(target) for target in {row["target"] for row in rows}}
        names = names if document["kind"] == "lint" else {target: target for target in names}
        return AcceptedFindings(
            {
                row["fingerprint"]: (names[row["target"]], SEVERITIES[SEVERITIES.index(row["severity"])])
                for row in rows
            }
        )
    except (KeyError, TypeError, ValueError, OSError):
        raise NumericsError(
            f"{path}: an entry lacks its fingerprint, target or severity. {_REMEDY}"
        ) from None


def write_baseline(path: Path, findings: Iterable[Finding]) -> None:
    """Sorted, and with nothing that moves, so that a change to it reads well in review."""
    rows = [
        {key: getattr(finding, key) for key in _KEPT} | {"target": stable_name(finding.target)}
        for finding in findings
    ]
    rows.sort(key=lambda row: (row["target"], row["rule"], row["module"] or "", row["fingerprint"]))
    write_output(
        path, BASELINE, json.dumps({"kind": _KIND, "schema": _SCHEMA, "findings": rows}, indent=2) + "\n"
    )
