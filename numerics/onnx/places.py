"""The module and the source line that torch's exporters leave on a node. This does not import torch."""

import ast
import functools
import itertools
import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from numerics._support.saved_frames import frames_in, users_frame

_SOURCE_OP = re.compile(r"target=torch\.ops\.([\w.]+)")


class ExportedFrom(NamedTuple):
    """Where in the torch model a node came from."""

    module: str | None
    file: str | None
    line: int | None
    op: str | None = None


def exported_from(
    name: str, doc: str, metadata: Mapping[str, str], reruns: Container[str] = ()
) -> ExportedFrom:
    """`reruns` are the scopes, such as `/fc_1`, that stand for a later call of a module."""
    facts = {key.removeprefix("pkg.torch.onnx."): value for key, value in metadata.items()}
    if "name_scopes" not in facts and "stack_trace" not in facts:
        return ExportedFrom(_scope(name, reruns), *users_frame(frames_in(doc)))
    module = _module(facts.get("name_scopes", "").rpartition(",")[0])
    source = _SOURCE_OP.search(facts.get("fx_node", ""))
    frame = users_frame(frames_in(facts.get("stack_trace", ""))[::-1])
    return ExportedFrom(module, *frame, source[1] if source else None)


def _scope(name: str, reruns: Container[str]) -> str | None:
    """The tracing exporter writes `/blocks/blocks.0/fc/Gemm` for a node of `blocks.0.fc`."""
    if not name.startswith("/"):
        return None
    path = name.rpartition("/")[0]
    parts = (path.rpartition("_")[0] if path in reruns else path).split("/")[1:]
    pairs = itertools.pairwise([*parts, ""])
    return ".".join(part for part, following in pairs if not following.startswith(f"{part}."))


@functools.lru_cache(maxsize=4096)
def _module(scopes: str) -> str | None:
    """The last of the scopes that come before the node's own name."""
    try:
        return str(ast.literal_eval(scopes + "]")[-1])
    except (SyntaxError, ValueError, IndexError, TypeError):
        return None
