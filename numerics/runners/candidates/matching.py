"""Pairing the model's inputs or outputs with a candidate's, whose names may differ."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from numerics._support.errors import NumericsError
from numerics.model.inputs.tensor_files import natural_key

Shapes = Mapping[str, Sequence[int] | None]
"""By name. A size that is not known is negative, and a shape that is not known is None."""


class UnorderedName(str):
    """A name from a format that keeps no order, so that its place among the others says nothing."""


def matched(
    ours: Shapes, theirs: Shapes, what: str, aliases: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Their name for each of ours that they have: by name, or else by order where that is unambiguous.

    Unordered names are paired by shape instead, where only one pairing fits.
    `aliases` has further names that they may use for ours. Where every name on one side is found, the
    other side may have more. `what` is `inputs` or `outputs` of something, for the error.
    """
    spelled, found = _spellings(theirs, ours), {}
    for name in ours:
        forms = name, _short(name), (aliases or {}).get(name, name)
        matches = (
            *(form for form in forms if form in theirs),
            *(spelled.get(_plain(form)) for form in forms),
        )
        if (match := next(filter(None, matches), None)) is not None:
            found[name] = match
    found = {name: match for name, match in found.items() if list(found.values()).count(match) == 1}
    left, others = [n for n in ours if n not in found], [n for n in theirs if n not in found.values()]
    if found and not (left and others):
        return found
    if len(others) > len(left):  # Intermediate tensors, of which only some could be ours.
        others = [name for name in others if any(_fits(ours[own], theirs[name]) for own in left)]
    if len(others) > 1 and any(isinstance(name, UnorderedName) for name in others):
        fitting = [(own, name) for own in left for name in others if _fits(ours[own], theirs[name])]
        if len(fitting) == len(left) == len(dict(fitting)) == len({name for _, name in fitting}):
            return found | dict(fitting)
        raise mismatch(ours, theirs, f"{what}, whose format keeps no order,")
    if all(re.fullmatch(r"input_*\d+", name) for name in others):  # TensorRT promises no order of its own.
        others.sort(key=natural_key)
    if len(left) == len(others) and _is_in_order([ours[n] for n in left], [theirs[n] for n in others]):
        return found | dict(zip(left, others, strict=True))
    raise mismatch(ours, theirs, what)


def mismatch(ours: Shapes, theirs: Shapes, what: str) -> NumericsError:
    return NumericsError(
        f"the {what} cannot be matched with the model's. It has {_listed(theirs)}, and the model has "
        f"{_listed(ours)}. Give them the same names."
    )


def _spellings(theirs: Shapes, ours: Shapes) -> dict[str, str]:
    """Their names by their plain forms, but for those that share one. `output1, output2` count from 1."""
    plain = {name: _plain(name) for name in theirs}
    numbered = {name: int(text[7:]) for name, text in plain.items() if re.fullmatch(r"output_\d+", text)}
    count = sum(bool(re.fullmatch(r"output_\d+", _plain(name))) for name in ours)
    if sorted(numbered.values()) == list(range(1, count + 1)) and not numbered.keys() & ours.keys():
        plain |= {name: f"output_{number - 1}" for name, number in numbered.items()}
    uses = Counter(plain.values())
    return {text: name for name, text in plain.items() if uses[text] == 1}


def _is_in_order(ours: Sequence[Sequence[int] | None], theirs: Sequence[Sequence[int] | None]) -> bool:
    """Whether nothing suggests another order. A shape that fits nowhere is wrong, and not misplaced."""
    return all(
        _fits(own, theirs[index]) or not any(_fits(own, other) for other in theirs)
        for index, own in enumerate(ours)
    )


def _fits(first: Sequence[int] | None, second: Sequence[int] | None) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(
        a == b or min(a, b) < 0 for a, b in zip(first, second, strict=True)
    )


def _plain(name: str) -> str:
    """`output_0` for `output[0]`, `output0` and `arr_0` alike."""
    return re.sub(r"^(?:output|arr)?_?(\d+)$", r"output_\1", re.sub(r"\W+", "_", name).strip("_"))


def _short(name: str) -> str:
    """`logits` for `output['logits']`."""
    return name.removeprefix("output") or name


def _listed(shapes: Shapes) -> str:
    named = [name if shape is None else f"{name} {list(shape)}" for name, shape in shapes.items()]
    return ", ".join(named[:12]) + (f" and {len(named) - 12} more" if len(named) > 12 else "") or "none"
