"""From a target on the command line to a model and its inputs."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from numerics._errors import TargetError, summarize
from numerics.program.capture import Call
from numerics.program.importing import load_attribute
from numerics.program.inputs import with_inputs
from numerics.program.state import seeded

_FORMS = "file.py:factory, package.module:factory, model.pt2 or hf:NAME"


def load_target(spec: str, seed: int = 0, inputs: Path | None = None) -> Call:
    """Build the target under `seed`. The file `inputs` replaces its own inputs."""
    with seeded(seed):
        if spec.startswith("hf:"):
            from numerics.program.huggingface import load_pretrained

            call = load_pretrained(spec.removeprefix("hf:"))
        elif spec.lower().endswith(".pt2"):
            call = _load_exported(Path(spec), has_inputs=inputs is not None)
        elif ":" in spec:
            call = _call_factory(spec)
        else:
            raise TargetError(f'"{spec}" is not a target. Write one of: {_FORMS}.')
    return with_inputs(call, inputs, replace_all=spec.startswith("hf:")) if inputs else call


def _call_factory(spec: str, **keywords: Any) -> Call:
    factory = load_attribute(spec)
    wanted = "It must be a function that returns (model, args) or (model, args, kwargs)."
    if isinstance(factory, torch.nn.Module) or not callable(factory):
        raise TargetError(f"{spec} is a {type(factory).__name__}. {wanted}")
    try:
        made = factory(**keywords)
    except (Exception, SystemExit) as error:
        raise TargetError(f"{spec} raised {summarize(error)}. {wanted}") from error
    if not isinstance(made, tuple | list) or len(made) not in (2, 3):
        size = f" of {len(made)}" if isinstance(made, tuple | list) else ""
        raise TargetError(f"{spec} returned a {type(made).__name__}{size}. {wanted}")
    try:
        code = getattr(inspect.unwrap(factory), "__code__", None)
        return replace(Call.checked(*made), origin=code and (code.co_filename, code.co_firstlineno))
    except TargetError as error:
        raise TargetError(f"{spec}: {error}") from None


def _load_exported(path: Path, has_inputs: bool) -> Call:
    if not path.is_file():
        raise TargetError(f"there is no file {path}. Check the path.")
    try:
        exported = torch.export.load(path)
    except Exception as error:
        raise TargetError(
            f"{path} is not a whole exported program ({summarize(error, 160)}). "
            "Save it with torch.export.save."
        ) from error
    if exported.example_inputs is None and not has_inputs:
        raise TargetError(f"{path} holds no example inputs. Give some with --inputs.")
    return Call.checked(exported)
