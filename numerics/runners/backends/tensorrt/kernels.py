"""The fused kernels of an engine, from the builder's log. That is no interface, so no verdict reads it."""

import re
from dataclasses import dataclass

_LINE = re.compile(r"^Name: (.*?), LayerType: .*, Metadata: (.*)$", re.MULTILINE)
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x00-\x1f]*(?:\[ONNX Layer: |$))")


@dataclass(frozen=True)
class Kernel:
    """One kernel, and the ONNX nodes that it computes."""

    name: str
    nodes: tuple[str, ...]


def kernels_in(listing: str) -> list[Kernel]:
    return [Kernel(name, tuple(dict.fromkeys(_NODE.findall(held)))) for name, held in _LINE.findall(listing)]
