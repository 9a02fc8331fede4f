"""From `--samples` to the calls that it stands for, one at a time."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from numerics._support.errors import TargetError, summarize
from numerics._support.files import decode
from numerics._support.ledger import note_read
from numerics._support.user_code import is_attribute_spec, load_attribute
from numerics.model import huggingface
from numerics.model.inputs.input_files import later_inputs, sample_of, samples_in
from numerics.model.inputs.sound_files import SOUNDS, Sound, sound_sample
from numerics.model.inputs.tensor_files import JSON, SUFFIXES, files_in, natural_key, read_tensors
from numerics.model.program.sample import Sample
from numerics.model.program.state import RandomState, seeded
from numerics.model.target import Target

_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_END = object()
_SHOWN = 5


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
    if path.is_dir():
        yield from _from_folder(path, call, pretrained)
    else:
        yield from _from_files([path], call, pretrained)


def _from_folder(folder: Path, call: Target, pretrained: str | None) -> Iterator[Sample]:
    """Its own files, or if it has none, those of each folder in it."""
    files, inner = _files_of(folder, pretrained), _inner_folders(folder, pretrained)
    if not (files or inner):
        kinds = ", ".join((*SUFFIXES, SOUNDS[0])) + (" or picture" if pretrained else "")
        raise TargetError(f"{folder} holds no {kinds} files. Name the folder that has the samples in it.")
    if not files:
        for other in inner:
            yield from _from_folder(other, call, pretrained)
        return
    names = ", ".join(map(str, inner[:_SHOWN])) + (
        f" and {len(inner) - _SHOWN:,} more" * (len(inner) > _SHOWN)
    )
    left_out = (
        (f"inner folders were left out: {names}. Give each as the samples to judge it.",) if inner else ()
    )
    for sample in _from_own_files(files, call, pretrained):
        yield replace(sample, caveats=(*sample.caveats, *left_out))


def _from_own_files(files: list[Path], call: Target, pretrained: str | None) -> Iterator[Sample]:
    """Arrays that are named for the model's inputs are one sample, which comes first."""
    arrays = {file.stem: file for file in files if file.suffix.lower() == ".npy"}
    if arrays and arrays.keys() & later_inputs(call):
        content = {name: read_tensors(file) for name, file in arrays.items()}
        yield sample_of(call, content, str(files[0].parent), replace_all=pretrained is not None)
        files = [file for file in files if file not in arrays.values()]
    yield from _from_files(files, call, pretrained)


def _from_files(files: list[Path], call: Target, pretrained: str | None) -> Iterator[Sample]:
    for file in files:
        note_read(file)
        suffix = file.suffix.lower()
        if suffix == ".py":
            raise TargetError(f"{file} names no function. Write it as {file}:function.")
        if suffix in SUFFIXES:
            yield from samples_in(call, file, replace_all=pretrained is not None)
        elif suffix in SOUNDS:
            yield (
                huggingface.sound_sample(pretrained, call, Sound.read(file).mono)
                if pretrained
                else sound_sample(call, file)
            )
        elif pretrained is None:
            raise TargetError(
                f"{file}: samples are read from {', '.join(SUFFIXES)} and .wav files. Text and pictures need "
                "an hf: target; for another, prepare them in a function and name it as file.py:function."
            )
        elif suffix in _PICTURES:
            yield huggingface.picture_sample(pretrained, call, file)
        else:
            yield from (huggingface.text_sample(pretrained, call, line) for line in _lines(file))


def _files_of(folder: Path, pretrained: str | None) -> list[Path]:
    """A folder of pictures or sounds often has a JSON file of labels too, which is no sample.

    Sounds beside arrays are taken for what a voice made of those.
    """
    pictures, tensors = files_in(folder, _PICTURES), files_in(folder, SUFFIXES)
    sounds = files_in(folder, SOUNDS) if all(file.suffix.lower() == JSON for file in tensors) else []
    return (pictures if pretrained else []) or sounds or tensors or pictures


def _inner_folders(folder: Path, pretrained: str | None) -> list[Path]:
    """Those with samples at any depth. Hidden ones, and links that lead back out to it, do not count."""
    suffixes = (*SUFFIXES, SOUNDS[0], *(_PICTURES if pretrained else ()))
    inner = (
        path
        for path in folder.iterdir()
        if path.is_dir() and not path.name.startswith(".")
        if not any(outer.resolve().is_relative_to(path.resolve()) for outer in (folder, *folder.parents))
    )
    holding = (path for path in inner if any(file.suffix.lower() in suffixes for file in path.rglob("[!.]*")))
    return sorted(holding, key=lambda path: natural_key(path.name))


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
