"""From `--samples` to the calls that it stands for, one at a time."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from numerics._support.errors import TargetError, summarize
from numerics._support.files import decode
from numerics._support.user_code import is_attribute_spec, load_attribute
from numerics.model import huggingface
from numerics.model.inputs.input_files import sample_of, samples_in
from numerics.model.inputs.tensor_files import SUFFIXES, files_in
from numerics.model.program.sample import Sample
from numerics.model.program.state import RandomState, seeded
from numerics.model.target import Target

_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_END = object()


def read_samples(spec: str, call: Target, target: str, seed: int = 0) -> Iterator[Sample]:
    """Whole calls of `call.model`, at least one. A function draws its random numbers under `seed`."""
    path, call = Path(spec), call.runnable()
    pretrained = target.removeprefix("hf:") if target.startswith("hf:") else None
    if not os.path.exists(spec):
        if not is_attribute_spec(spec):
            raise TargetError(
                f'there is no file or folder "{spec}". Give a file, a folder or file.py:function.'
            )
        yield from _from_function(spec, call, seed)
        return
    for file in _files_of(path, pretrained) if path.is_dir() else [path]:
        suffix = file.suffix.lower()
        if suffix == ".py":
            raise TargetError(f"{spec} names no function. Write it as {spec}:function.")
        if suffix in SUFFIXES:
            yield from samples_in(call, file, replace_all=pretrained is not None)
        elif pretrained is None:
            raise TargetError(
                f"{file}: samples are read from {', '.join(SUFFIXES)} files. Text and pictures need an hf: "
                "target; for another, prepare them in a function and name it as file.py:function."
            )
        elif suffix in _PICTURES:
            yield huggingface.picture_sample(pretrained, call, file)
        else:
            yield from (huggingface.text_sample(pretrained, call, line) for line in _lines(file))


def _files_of(folder: Path, pretrained: str | None) -> list[Path]:
    """A folder of pictures often has a JSON file of labels too, which is no sample."""
    pictures = files_in(folder, _PICTURES)
    files = (pictures if pretrained else []) or files_in(folder, SUFFIXES) or pictures
    if not files:
        kinds = ", ".join(SUFFIXES) + (" or picture" if pretrained else "")
        raise TargetError(f"{folder} holds no {kinds} files. Name the folder that has the samples in it.")
    return files


def _lines(path: Path) -> list[str]:
    try:
        text = decode(path.read_bytes())
    except OSError as error:
        raise TargetError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    lines = [line for line in text.split("\n") if line.strip()]
    if not lines or "\0" in text:
        raise TargetError(f"{path} {'is not' if lines else 'holds no'} text. Write one input on each line.")
    return lines


def _from_function(spec: str, target: Target, seed: int) -> Iterator[Sample]:
    """The function has generators of its own, so that it gives the same whatever runs between its items."""
    items = _items(spec)
    with seeded(seed):
        state = RandomState.now()
    for index in itertools.count():
        with seeded(seed):
            state.restore()
            item, state = next(items, _END), RandomState.now()
        if item is _END:
            break
        yield sample_of(target, item, f"sample {index} of {spec}", replace_all=True, any_keyword=True)
    if not index:
        raise TargetError(f"{spec} gave no samples. It must give at least one.")


def _items(spec: str) -> Iterator[Any]:
    function = load_attribute(spec)
    wanted = "It must be a function that returns or yields argument tuples or keyword dicts."
    if not callable(function):
        raise TargetError(f"{spec} is a {type(function).__name__}. {wanted}")
    try:
        made = function()
        is_several = isinstance(made, Iterable) and not isinstance(made, Tensor | Mapping | str)
        if is_several:
            yield from made
    except (Exception, SystemExit) as error:
        raise TargetError(f"{spec} raised {summarize(error)}. {wanted}") from error
    if not is_several:
        raise TargetError(f"{spec} returned a {type(made).__name__}. {wanted}")
