"""From a target on the command line to a model and its inputs."""

import contextlib
import importlib.util
import inspect
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from numerics._support.errors import TargetError, summarize, unknown
from numerics._support.user_code import load_attribute
from numerics.model.exported_files import read_exported
from numerics.model.inputs.input_files import with_inputs
from numerics.model.program.state import seeded
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target

_FORMS = "file.py:factory, package.module:factory, model.pt2, model.onnx or hf:NAME"


def load_target(spec: str, seed: int = 0, inputs: Path | None = None) -> Target:
    """Build the target under `seed`. The file `inputs` replaces its own inputs."""
    with _seeding(seed):
        if spec.startswith("hf:"):
            from numerics.model.huggingface import load_pretrained

            target = load_pretrained(spec.removeprefix("hf:"))
        elif spec.lower().endswith(".pt2"):
            target = _load_exported(Path(spec), has_inputs=inputs is not None)
        elif is_onnx(spec):
            target = Target.checked(read_onnx(spec))
        elif ":" in spec:
            target = _call_factory(spec, {})
        else:
            raise TargetError(f'"{spec}" is not a target. Write one of: {_FORMS}.')
    return with_inputs(target, inputs, replace_all=spec.startswith("hf:")) if inputs else target


def is_onnx(spec: object) -> bool:
    named = os.fspath(spec) if isinstance(spec, str | os.PathLike) else ""
    return named.lower().endswith(".onnx") and not named.startswith(("cmd:", "hf:"))


def require_onnx(path: str | os.PathLike[str]) -> None:
    if importlib.util.find_spec("onnx_ir") is None:
        raise TargetError(f'{path} needs onnx and onnx-ir; pip install "torch-numerics[onnx]".')


def read_onnx(path: str | os.PathLike[str]) -> SavedGraph:
    require_onnx(path)
    from numerics.onnx.target import OnnxTarget

    return OnnxTarget.read(Path(path), os.fspath(path))


def given_target(model: Any, args: Any = (), kwargs: Any = None, seed: int = 0) -> Target:
    """What a Python caller means. The model may be any target that the command takes."""
    if not isinstance(model, str | os.PathLike):
        return Target.checked(model, args, kwargs)
    loaded = load_target(os.fspath(model), seed)
    if isinstance(args, tuple | list) and not args and not kwargs:
        return loaded
    return replace(loaded, sample=Target.checked(loaded.model, args, kwargs).sample, others=())


def load_varied(spec: str, keywords: Mapping[str, Any], seed: int = 0) -> Target:
    """Build a factory's target under `seed`, with `keywords` passed to the factory."""
    if spec.startswith("hf:") or spec.lower().endswith(".pt2") or ":" not in spec:
        raise TargetError(
            f'"{spec}" has no factory to pass {", ".join(keywords)} to. '
            "Write a function that takes it and returns (model, args), and name that as file.py:factory."
        )
    with _seeding(seed):
        return _call_factory(spec, keywords)


def _seeding(seed: int) -> contextlib.AbstractContextManager[None]:
    """A factory may draw on a GPU as well. Seeding that does not start it."""
    torch.cuda.manual_seed_all(seed)
    return seeded(seed)


def _check_keywords(spec: str, factory: Any, keywords: Mapping[str, Any]) -> None:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):
        return
    names = [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    wrong = [keyword for keyword in keywords if keyword not in names]
    if wrong and not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        problem = (
            unknown("keyword", wrong[0], names) if names else f"it takes no keyword. Add {wrong[0]} to it."
        )
        raise TargetError(f"{spec}: {problem}")


def _call_factory(spec: str, keywords: Mapping[str, Any]) -> Target:
    factory = load_attribute(spec)
    wanted = "It must be a function that returns (model, args) or (model, args, kwargs)."
    if isinstance(factory, torch.nn.Module) or not callable(factory):
        raise TargetError(f"{spec} is a {type(factory).__name__}. {wanted}")
    _check_keywords(spec, factory, keywords)
    try:
        made = factory(**keywords)
    except (Exception, SystemExit) as error:
        given = ", ".join(f"{keyword}={value!r}" for keyword, value in keywords.items())
        raise TargetError(f"{spec}{given and f'({given})'} raised {summarize(error)}. {wanted}") from error
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        size = f" of {len(made)}" if isinstance(made, tuple | list) else ""
        raise TargetError(f"{spec} returned a {type(made).__name__}{size}. {wanted}")
    try:
        code = getattr(inspect.unwrap(factory), "__code__", None)
        return replace(Target.checked(*made), origin=code and (code.co_filename, code.co_firstlineno))
    except TargetError as error:
        raise TargetError(f"{spec}: {error}") from None


def _load_exported(path: Path, has_inputs: bool) -> Target:
    exported = read_exported(path)
    if exported.example_inputs is None and not has_inputs:
        raise TargetError(f"{path} holds no example inputs. Give some with --inputs.")
    return Target.checked(exported)
