"""The kinds of file that we write, and how to tell an earlier one, of any release, from a user's own."""

import json
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ONNX_MARK = "numerics.output"
"""The key, in an ONNX file's `metadata_props`, of the name of its kind."""
MARKDOWN_MARK = "<!-- written by torch-numerics -->"
_HEAD_BYTES = 65536


@dataclass(frozen=True)
class Kind:
    """One kind of output."""

    name: str
    matches: Callable[[Path], object]
    """Whether a file is one of them. It may raise for a file of another format."""


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _has(pattern: str) -> Callable[[Path], object]:
    return lambda path: re.search(pattern.encode(), _head(path), re.MULTILINE)


def _json(path: Path) -> Any:
    """The file's object. A file that starts otherwise is not read to its end."""
    return json.loads(path.read_bytes()) if b"{" in _head(path)[:16] else {}


def _is_report(path: Path) -> bool:
    content = _json(path)
    is_diff = {"changes", "unchanged"} <= content.keys()  # Its versions are only those that differ.
    return {"kind", "schema", "seed"} <= content.keys() and (is_diff or "numerics" in content["versions"])


def _is_repro_data(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read("archive/data.pkl")
    return all(key in pickled for key in (b"weights", b"inputs", b"float64"))


def _is_fixed_program(path: Path) -> bool:
    """It is saved through a buffer. One that is saved to a path has that file's name as its inner folder."""
    with zipfile.ZipFile(path) as archive:
        return path.stem != "archive" and "archive/models/model.json" in archive.namelist()


def _onnx(name: str) -> Kind:
    def matches(path: Path) -> bool:
        import onnx

        marks = onnx.load(path, format="protobuf", load_external_data=False).metadata_props
        return any((mark.key, mark.value) == (ONNX_MARK, name) for mark in marks)

    return Kind(name, matches)


def weights_of(graph: Path, kind: Kind) -> Kind:
    """The kind of the external data beside `graph`, which must itself be of `kind` and refer to it."""
    return Kind(
        f"{kind.name}'s weights",
        lambda path: kind.matches(graph) and path.name.encode() in graph.read_bytes(),
    )


def inputs_of(graph: Path) -> Kind:
    """The kind of the inputs beside an ONNX repro. They are in Polygraphy's format, which has no mark."""
    return Kind("ONNX repro's inputs", lambda path: ONNX_REPRO.matches(graph) and _has(r"\A\[\{")(path))


REPORT = Kind("JSON report", _is_report)
PAGE = Kind("HTML report", _has(r"style-src 'unsafe-inline'\">\s*<title>(Diagnosis of|Numerics:) "))
MARKDOWN = Kind(
    "Markdown summary",
    lambda path: (
        _has(r"\A\s*## Numerics")(path) and path.read_bytes().rstrip().endswith(MARKDOWN_MARK.encode())
    ),
)
SARIF = Kind("SARIF log", lambda path: _json(path)["runs"][0]["tool"]["driver"]["name"] == "torch-numerics")
BASELINE = Kind("lint baseline", lambda path: _json(path)["kind"] == "lint-baseline")
POLICY = Kind("policy", _has(r"\A(\xef\xbb\xbf)?(\s|#.*\n|(description|extends) *=.*\n)*schema *= *\d"))
POLICY_FIX = Kind("fix", _has(r'^description = "A fix for '))
PROBED_POLICY = Kind("probed policy", _has(r'^description = "How .* accumulates, as probed\."'))
REPRO = Kind("repro", _has(r'\A"""Shows a numerical fault\. '))
REPRO_DATA = Kind("repro's data", _is_repro_data)
FIXED_PROGRAM = Kind("fixed program", _is_fixed_program)
ONNX_FIX = _onnx("mended ONNX file")
ONNX_REPRO = _onnx("ONNX repro")
