"""What a converted or exported file has kept of its target: its nodes, and its weights before rounding."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir
import torch
from torch import Tensor

from numerics.onnx.model import OnnxModel
from numerics.onnx.ops.dtypes import tensor_of
from numerics.onnx.ops.noise import STREAM
from numerics.onnx.ops.registry import fixed_tensor
from numerics.onnx.ports import CASTS, is_constant, is_float
from numerics.onnx.reading import NAMELESS

_CLAMPED = 1e-4, 1e4
"""Converters may clamp a weight whose magnitude lies outside these."""
_FEW = 4
"""This many equal numbers may well be another weight's."""


def adopt_names(converted: OnnxModel, original: OnnxModel) -> dict[str, Tensor]:
    """Give the converted nodes their originals' names, places and draws. Find their weights' originals."""
    pairs = _pairs(converted, original)
    weights = {}
    for node, old in pairs.items():
        for own, theirs in zip(map(_uncast, node.inputs), map(_uncast, old.inputs), strict=False):
            narrow, wide = _weight(own), _weight(theirs)
            if own and narrow is not None and wide is not None and _is_rounding(narrow, wide):
                weights[str(own.name)] = wide
    free = {old.name for old in pairs.values()} - {n.name for n in converted.nodes.values() if n not in pairs}
    for node, old in pairs.items():
        node.name = old.name if old.name in free else node.name
        node.doc_string = node.doc_string or old.doc_string
        node.metadata_props.update(old.metadata_props)
        if STREAM in node.meta and STREAM in old.meta:
            node.meta[STREAM] = old.meta[STREAM]
    converted.nodes = {str(node.name): node for node in converted.nodes.values()}
    return weights


def find_weights(exported: OnnxModel, wide: Iterable[Tensor]) -> dict[str, Tensor]:
    """The originals of an export's weights, known by their values. Exporters transpose some."""
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for tensor in (part.detach() for part in wide if part.is_floating_point() and part.numel() > _FEW):
        for form in (tensor, *([tensor.T] if tensor.ndim == 2 else [])):
            by_shape.setdefault(form.shape, []).append(form)
    weights = {}
    for value in dict.fromkeys(item for node in exported.nodes.values() for item in node.inputs):
        if value and (narrow := _weight(value)) is not None:
            alike = (
                part for part in by_shape.get(narrow.shape, ()) if _is_rounding(narrow, part, strict=True)
            )
            if (found := next(alike, None)) is not None:
                weights[str(value.name)] = found
    return weights


def _weight(value: ir.Value | None) -> Tensor | None:
    tensor = fixed_tensor(value) if value and is_constant(value) else None
    return tensor_of(tensor) if tensor is not None and tensor.dtype.is_floating_point() else None


def _is_rounding(narrow: Tensor, wide: Tensor, strict: bool = False) -> bool:
    """Unless `strict`, what is very large or very small may have been clamped."""
    if narrow.shape != wide.shape or not 1 < narrow.itemsize < wide.itemsize:
        return False
    if narrow.ndim and len(narrow) > _FEW and not _is_rounding(narrow[:_FEW], wide[:_FEW], strict):
        return False
    low, high = (_CLAMPED[0], torch.finfo(narrow.dtype).max) if strict else _CLAMPED
    own, size = narrow.to(wide.dtype), wide.abs()
    is_near = (own - wide).abs() <= torch.finfo(narrow.dtype).eps * size
    is_clamped = ((size < low) & (own.abs() <= low)) | ((size > high) & (own * wide.sign() >= high))
    return bool((is_near | is_clamped | (own.isnan() & wide.isnan())).all())


def _uncast(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and _is_added(node):
        value = node.inputs[0]
    return value


def _is_added(node: ir.Node) -> bool:
    """Whether a converter may have put it in or taken it out."""
    is_cast = node.op_type in CASTS and not (
        node.inputs[0] and node.inputs[0].type and not is_float(node.inputs[0])
    )
    return node.op_type == "Identity" or is_cast


def _pairs(converted: OnnxModel, original: OnnxModel) -> dict[ir.Node, ir.Node]:
    """By name, by the name of a result, or else as the first node of its type that reads the same values."""
    makers = {output.name: node for node in original.nodes.values() for output in node.outputs}
    same: dict[ir.Value | None, ir.Value | None] = dict(
        zip(converted.inputs.values(), original.inputs.values(), strict=False)
    )
    pairs: dict[ir.Node, ir.Node] = {}
    taken: set[ir.Node] = set()

    def reading_the_same(node: ir.Node) -> Iterator[ir.Node]:
        known = {at: same[value] for at, value in enumerate(map(_uncast, node.inputs)) if value in same}
        for reader in _readers(next(iter(known.values()), None)):
            given = list(map(_uncast, reader.inputs))
            if len(given) == len(node.inputs) and all(given[at] is value for at, value in known.items()):
                weights = zip(map(_weight, map(_uncast, node.inputs)), map(_weight, given), strict=True)
                if all(
                    a is None or b is None or a.dtype == b.dtype or _is_rounding(a, b) for a, b in weights
                ):
                    yield reader

    for name, node in converted.nodes.items():
        named = [] if node.meta.get(NAMELESS) else [original.nodes.get(name)]
        likely = [
            *named,
            makers.get(node.outputs[0].name),
            *([] if _is_added(node) else reading_the_same(node)),
        ]
        if old := next((n for n in likely if n and n.op_type == node.op_type and n not in taken), None):
            pairs[node] = old
            taken.add(old)
            same.update(zip(node.outputs, old.outputs, strict=False))
    return pairs


def _readers(value: ir.Value | None) -> Iterator[ir.Node]:
    for node in sorted(value.consumers(), key=lambda item: str(item.name)) if value else ():
        yield from _readers(node.outputs[0]) if _is_added(node) else [node]
