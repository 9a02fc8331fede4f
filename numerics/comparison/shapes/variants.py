"""From `--vary KEYWORD=1,2,3` to calls of one model."""

import ast
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from numerics._support.errors import NumericsError, TargetError
from numerics.comparison.shapes.records import values_label
from numerics.comparison.targets import is_onnx, load_varied, read_onnx
from numerics.model.capture.copier import Copier
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target

MAX_SHAPES = 1000


@dataclass(frozen=True, eq=False)
class Variant:
    """What the factory made of one value for each keyword."""

    values: Mapping[str, Any]
    target: Target

    @property
    def label(self) -> str:
        return values_label(self.values)


def combinations(options: Sequence[str]) -> list[dict[str, Any]]:
    """Every choice of one value from each option, the last option changing fastest."""
    choices: dict[str, list[Any]] = {}
    for option in options:
        keyword, equals, text = (part.strip() for part in option.partition("="))
        values = _values(text)
        if not (equals and keyword.isidentifier() and values) or "" in values:
            raise NumericsError(f'--vary "{option}" is not a keyword with values. Write it as size=1,2,3.')
        choices.setdefault(keyword, []).extend(values)
    if not choices:
        raise NumericsError("nothing varies. Name a keyword of the factory, as in --vary size=1,2,3.")
    if (count := math.prod(map(len, choices.values()))) > MAX_SHAPES:
        raise NumericsError(
            f"--vary gives {count:,} shapes, and the limit is {MAX_SHAPES:,}. Give fewer values."
        )
    return [dict(zip(choices, entry, strict=True)) for entry in itertools.product(*choices.values())]


def _values(text: str) -> list[Any]:
    """Python literals, tuples among them. Any other word is a string."""

    def literal(source: str) -> Any:
        try:
            return ast.literal_eval(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return int(source) if source.isdecimal() and len(source) < 20 else source

    whole = literal(f"[{text}]")
    return whole if isinstance(whole, list) else [literal(word.strip()) for word in text.split(",")]


def load_variants(target: str, choices: Sequence[Mapping[str, Any]], seed: int) -> list[Variant]:
    """Each model holds the first one's weights, whatever the factory drew for it."""
    if is_onnx(target):
        return _sized(read_onnx(target), choices, seed)
    variants: list[Variant] = []
    for values in choices:
        variants.append(Variant(values, load_varied(target, values, seed)))
        _take_weights(variants[-1], variants[0])
    return variants


def _sized(model: SavedGraph, choices: Sequence[Mapping[str, Any]], seed: int) -> list[Variant]:
    """For a file, each keyword is the name of an open dimension."""
    for keyword, value in (item for values in choices for item in values.items()):
        if type(value) is not int or value < 0:
            raise TargetError(f"{keyword}={value!r} is no size for {model.name}. Give whole numbers.")
    return [
        Variant(choice, Target(model, model.made_up(seed, choice), is_made_up=True)) for choice in choices
    ]


class _Finder(Copier):
    """Walks a model as a copy would, and keeps the tensors themselves."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.found: list[Tensor] = []
        self.model(model)

    def tensor(self, tensor: Tensor, cast: bool = True) -> Tensor:
        self.found.append(tensor)
        return tensor


def _take_weights(variant: Variant, first: Variant) -> None:
    """A mask or a table that is sized to the input is no weight, and stays the variant's own."""
    if variant.target.model is first.target.model:
        return
    ours, theirs = _Finder(variant.target.model).found, _Finder(first.target.model).found

    def kinds(tensors: list[Tensor], parameters: bool) -> list[Tensor]:
        return [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) == parameters]

    if [(kind.shape, kind.dtype) for kind in kinds(ours, True)] != [
        (kind.shape, kind.dtype) for kind in kinds(theirs, True)
    ]:
        raise TargetError(
            f"the model has other parameters at {variant.label} than at {first.label}, so one set of weights "
            "cannot serve both. Vary only the inputs, or run compare on each model."
        )
    pairs = list(zip(kinds(ours, True), kinds(theirs, True), strict=True))
    if len(ours) == len(theirs):
        pairs += zip(kinds(ours, False), kinds(theirs, False), strict=True)
    for own, held in pairs:
        if (own.shape, own.dtype, own.layout) == (held.shape, held.dtype, held.layout):
            own.data = held.data
