"""Lint findings as SARIF 2.1.0, for code scanning services."""

import json
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from numerics._support.output_kinds import SARIF
from numerics._support.outputs import write_output
from numerics._version import __version__
from numerics.linting.records import Finding, LintReport, LintRule
from numerics.linting.registry import all_rules
from numerics.reporting.locations import full_message, place_of, project_path, project_root, target_file

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"

Json = dict[str, Any]


def write_sarif(path: Path | None, report: LintReport) -> None:
    if path is not None:
        write_output(path, SARIF, json.dumps(sarif_log(report), indent=2) + "\n")


def sarif_log(report: LintReport) -> Json:
    """The open findings. A service that ignores SARIF's suppressions would raise the others as alerts."""
    root, rules = project_root(), all_rules()
    order = {name: index for index, name in enumerate(rules)}
    unused = [
        _notification(suppression.message, project_path(suppression.file, root), suppression.line)
        for suppression in report.unused_suppressions
    ]
    unchecked = [
        _notification(f"{other.target}: {other.reason}", project_path(target_file(other.target), root), None)
        for other in report.unchecked
    ]
    driver = {"name": "torch-numerics", "version": __version__, "rules": list(map(_rule, rules.values()))}
    invocation = {
        "executionSuccessful": all(other.op is not None for other in report.unchecked),
        "toolConfigurationNotifications": unused,
        "toolExecutionNotifications": unchecked,
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "results": [_result(finding, order.get(finding.rule, -1), root) for finding in report.findings],
        "properties": {
            "policy": report.policy,
            "verdict": report.verdict,
            "suppressed": len(report.suppressed),
            "baselined": len(report.baselined),
        },
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _rule(rule: LintRule) -> Json:
    return {
        "id": rule.name,
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": rule.summary},
        "help": {"text": rule.description, "markdown": rule.description},
        "defaultConfiguration": {"level": rule.severity},
    }


def _result(finding: Finding, rule_index: int, root: Path) -> Json:
    file, line = place_of(finding, root)
    if file is None:  # GitHub refuses a result with no file, so give the nearest thing to one.
        outside = finding.file or target_file(finding.target)
        file, line = (
            (os.path.abspath(outside), finding.line) if outside else (finding.target or "model", None)
        )
    location = _location(file, line)
    if finding.module:
        location["logicalLocations"] = [{"fullyQualifiedName": finding.module, "kind": "module"}]
    details = {key: getattr(finding, key) for key in ("op", "dtype", "target", "backend", "introduced_by")}
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message(full_message(finding, root)),
        "locations": [location],
        "partialFingerprints": {"numerics/v1": finding.fingerprint} if finding.fingerprint else {},
        "properties": {key: value for key, value in details.items() if value},
    }


def _notification(text: str, file: str | None, line: int | None) -> Json:
    return {
        "level": "warning",
        "message": _message(text),
        "locations": [_location(file, line)] if file else [],
    }


def _location(file: str, line: int | None) -> Json:
    absolute = os.path.isabs(file)
    artifact = {"uri": Path(file).as_uri()} if absolute else {"uri": quote(os.fsencode(file))}
    return {"physicalLocation": {"artifactLocation": artifact, "region": {"startLine": max(line or 1, 1)}}}


def _message(text: str) -> Json:
    """Even in plain text, SARIF reads `[a](b)` as a link and `{0}` as a placeholder."""
    plain = re.sub(r"[{}]", r"\g<0>\g<0>", text)
    return {"text": re.sub(r"[][\\]", r"\\\g<0>", plain) if "](" in plain else plain}
