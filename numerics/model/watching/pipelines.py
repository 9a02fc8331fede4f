"""`hf:NAME` for one of diffusers' pipelines, which is called once while it is watched."""

import contextlib
import importlib.util
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from numerics._support.errors import TargetError, summarize
from numerics._support.logs import is_verbose
from numerics.model.watching.components import WatchedProgram
from numerics.model.watching.watch import watch

_INDEX = "model_index.json"
_DEFAULTS = {"num_inference_steps": 4, "output_type": "np"}
_PROMPT = "A red fox asleep under a pine tree in the snow, photograph"


def names_pipeline(name: str) -> bool:
    """Whether the folder or the repository holds a pipeline."""
    if os.path.isdir(name):
        return os.path.isfile(os.path.join(name, _INDEX))
    if importlib.util.find_spec("huggingface_hub") is None:
        return False
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with contextlib.suppress(Exception):  # Loading it as a model will say what is wrong.
        is_model = isinstance(try_to_load_from_cache(name, "config.json"), str)
        return not is_model and bool(hf_hub_download(name, _INDEX))
    return False


def load_pipeline(name: str) -> Any:
    """In float32, whatever it is stored in."""
    try:
        import diffusers
        import transformers
    except ImportError as error:
        raise TargetError(
            f"hf:{name} is a pipeline, and needs {error.name}. Run: pip install {error.name}"
        ) from None
    for library in () if is_verbose() else (diffusers.utils, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    try:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(name).to(torch.float32)
    except Exception as error:
        raise TargetError(
            f"hf:{name} cannot be loaded: {summarize(error, 240)}. Load it in a script, and use run:."
        ) from error
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_pipeline(pipeline: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> WatchedProgram:
    """With a prompt of ours and four steps, unless the arguments say otherwise."""
    signature = inspect.signature(pipeline.__call__)
    try:
        given = signature.bind_partial(*args, **kwargs).arguments
        defaults = _DEFAULTS | ({} if "prompt_embeds" in given else {"prompt": _PROMPT})
        ours = {key: value for key, value in defaults.items() if key in signature.parameters.keys() - given}
        with watch() as program:
            pipeline(*args, **kwargs, **ours)
    except Exception as error:
        raise TargetError(
            f"{type(pipeline).__name__} raised {summarize(error, 240)}. "
            "Call it in a script with the arguments that it needs, and give run:SCRIPT.py."
        ) from error
    return program
