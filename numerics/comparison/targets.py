"""From a target on the command line to a model and its inputs."""

import contextlib
import importlib.util
import inspect
import os
import shlex
from collections.abc import Mapping, Sequence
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
from numerics.model.watching.components import WatchedProgram
from numerics.model.watching.names import is_pipeline
from numerics.model.watching.pipelines import load_pipeline, names_pipeline, run_pipeline
from numerics.model.watching.scripts import run_script

_FORMS = "file.py:factory, package.module:factory, model.pt2, model.onnx, hf:NAME or run:SCRIPT.py"


def load_target(spec: str, seed: int = 0, inputs: Path | None = None) -> Target | WatchedProgram:
    """Build the target, or run it, under `seed`. The file `inputs` replaces its own inputs."""
    if not _is_program(spec):
        return _load_model(spec, seed, inputs)
    if inputs:
        raise TargetError(f"{spec} is judged on the calls that it makes, so it takes no --inputs.")
    return _run_program(spec, (), {}, seed)


def with_arguments(spec: str, arguments: Sequence[str] | None) -> str:
    """The target, with the words that followed it on the command line."""
    if arguments and not spec.startswith("run:"):
        raise TargetError(f'"{arguments[0]}" follows the target, and only run:SCRIPT.py takes arguments.')
    return f"{spec} {shlex.join(arguments)}" if arguments else spec


def refuse_modules(modules: Sequence[str], case: str) -> None:
    if modules:
        raise TargetError(f"{case} is one model, with no components to choose from. Leave out --module.")


def _is_program(spec: str) -> bool:
    return spec.startswith("run:") or (spec.startswith("hf:") and names_pipeline(spec.removeprefix("hf:")))


def _run_program(program: Any, args: Any, kwargs: Any, seed: int) -> WatchedProgram:
    """A script or a pipeline by its name, or a pipeline itself."""
    args, kwargs = ((), args) if isinstance(args, Mapping) and not kwargs else (args, kwargs)
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    with _seeding(seed):
        if not isinstance(program, str):
            return run_pipeline(program, args, kwargs or {})
        if program.startswith("hf:"):
            return run_pipeline(load_pipeline(program.removeprefix("hf:")), args, kwargs or {})
        if args or kwargs:
            raise TargetError(f"a script takes its arguments in the target, as in '{program} --steps 3'.")
        return run_script(program.removeprefix("run:"))


def _load_model(spec: str, seed: int, inputs: Path | None = None) -> Target:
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
    return named.lower().endswith(".onnx") and not named.startswith(("cmd:", "hf:", "run:"))


def require_onnx(path: str | os.PathLike[str]) -> None:
    if importlib.util.find_spec("onnx_ir") is None:
        raise TargetError(f'{path} needs onnx and onnx-ir; pip install "torch-numerics[onnx]".')


def read_onnx(path: str | os.PathLike[str]) -> SavedGraph:
    require_onnx(path)
    from numerics.onnx.target import OnnxTarget

    return OnnxTarget.read(Path(path), os.fspath(path))


def given_target(model: Any, args: Any = (), kwargs: Any = None, seed: int = 0) -> Target | WatchedProgram:
    """What a Python caller means. The model may be any target that the command takes."""
    has_no_arguments = isinstance(args, tuple | list) and not args and not kwargs
    if isinstance(model, WatchedProgram):
        if not has_no_arguments:
            raise TargetError("a watched program is judged on the calls that it made. Give it no arguments.")
        return model
    if is_pipeline(model) or (isinstance(model, str) and _is_program(model)):
        return _run_program(model, args, kwargs, seed)
    if not isinstance(model, str | os.PathLike):
        return Target.checked(model, args, kwargs)
    loaded = _load_model(os.fspath(model), seed)
    if has_no_arguments:
        return loaded
    return replace(loaded, sample=Target.checked(loaded.model, args, kwargs).sample, others=())


def load_varied(spec: str, keywords: Mapping[str, Any], seed: int = 0) -> Target:
    """Build a factory's target under `seed`, with `keywords` passed to the factory."""
    if spec.startswith(("hf:", "run:")) or spec.lower().endswith(".pt2") or ":" not in spec:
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
