"""The JSON of Polygraphy's `--save-inputs` and `--save-outputs`, without Polygraphy."""

import base64
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numerics._support.errors import TargetError
from numerics._support.files import decode
from numerics.model.inputs.tensor_files import load_numpy, load_torch, reading

Iteration = dict[str, Any]
"""Tensors by name, still encoded."""


def saved_inputs(path: Path) -> list[Iteration]:
    with reading(path):
        content = json.loads(decode(path.read_bytes()))
    if _class_of(content) == "RunResults":
        raise TargetError(f"{path} holds Polygraphy's outputs. Give the file that --save-inputs wrote.")
    iterations = content if isinstance(content, list) else [content]
    if not iterations or not all(map(_is_iteration, iterations)):
        raise TargetError(
            f"{path} is not a file of Polygraphy's inputs. Write it with --save-inputs, or use an .npz file."
        )
    return iterations


def inputs_json(calls: Iterable[Mapping[str, Tensor]]) -> str:
    """What `--load-inputs` takes."""
    return json.dumps([{name: _encoded(tensor) for name, tensor in call.items()} for call in calls])


def _encoded(tensor: Tensor) -> dict[str, str]:
    buffer, dense = io.BytesIO(), tensor.detach().clone(memory_format=torch.contiguous_format)
    if tensor.dtype == torch.bfloat16:  # NumPy lacks it.
        torch.save(dense, buffer)
        return {"tensor": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "Tensor"}
    np.save(buffer, dense.numpy(), allow_pickle=False)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


def saved_runs(content: Any) -> list[tuple[str, list[Iteration]]] | None:
    """Each runner's name with its outputs, or None where the parsed JSON is not Polygraphy's outputs."""
    if _class_of(content) != "RunResults":
        return None
    return [(runner, [result["outputs"] for result in results]) for runner, results in content["lst"]]


def decoded(iteration: Iteration, path: Path) -> dict[str, Tensor]:
    with reading(path):
        return {name: _tensor(value) for name, value in iteration.items()}


def _class_of(value: Any) -> str | None:
    """Old releases have the class as a key."""
    if not isinstance(value, dict):
        return None
    old = (key for key, mark in value.items() if mark == "polygraphy_serialized_json_type")
    return value.get("polygraphy_class") or next(old, "").removeprefix("__polygraphy_encoded_") or None


def _is_iteration(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(_class_of, value.values()))


def _tensor(value: dict[str, Any]) -> Tensor:
    if "values" in value:
        return _tensor(value["values"])
    if "tensor" in value:
        tensor = load_torch(io.BytesIO(base64.b64decode(value["tensor"], validate=True)))
        return tensor.detach()
    text = value["array"]
    is_raw = text.startswith(("\x93NUMPY", "PK\x03\x04"))  # Old releases, which may also wrap it in an .npz.
    array = load_numpy(
        io.BytesIO(text.encode("latin-1") if is_raw else base64.b64decode(text, validate=True))
    )
    return array if isinstance(array, Tensor) else next(iter(array.values()))
