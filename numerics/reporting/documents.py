"""Records as JSON."""

import contextlib
import dataclasses
import importlib.metadata
import json
import math
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numerics._support.output_kinds import REPORT
from numerics._support.outputs import write_output
from numerics._version import __version__

SCHEMAS = {
    "backends": 1,
    "compare": 1,
    "coverage": 1,
    "diagnose": 1,
    "diff": 1,
    "lint": 1,
    "policy-check": 1,
    "policy-diff": 1,
    "policy-explain": 1,
    "policy-init": 1,
    "policy-show": 1,
    "probe": 1,
    "pytest": 1,
    "shapes": 1,
}
"""The version of each kind of document. Adding a key does not change it."""
_LIBRARIES = "torch", "numpy", "transformers", "diffusers", "timm", "torchvision", "torchao", "triton"
"""Those whose upgrade can change a model's numbers on any backend. A result names its backend's own."""


def plain(value: Any) -> Any:
    """`value` in JSON's own types, with NaN and the infinities as strings."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    return value if value is None or isinstance(value, bool | int | str) else str(value)


def document(kind: str, content: Any, seed: int | None = None) -> dict[str, Any]:
    versions = {"numerics": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    body = plain(content)
    for result in body.get("results", ()):
        versions |= result.get("versions", {})
    return {"kind": kind, "schema": SCHEMAS[kind], "versions": versions, "seed": seed, **body}


def write_document(path: Path | None, kind: str, content: Any, seed: int | None = None) -> None:
    if path is not None:
        write_output(
            path, REPORT, json.dumps(document(kind, content, seed), indent=2, allow_nan=False) + "\n"
        )
