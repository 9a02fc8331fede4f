"""ONNX Runtime in this process, for graphs that we derive from one that it has run."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from numerics._support.arrays import from_bits
from numerics.onnx.model import OnnxModel

Feeds = Mapping[str, Tensor]
GraphFunction = Callable[[Feeds], dict[str, Any]]


def plain_session(model: ir.Model) -> Any:
    """It computes each node as it stands."""
    import onnxruntime

    if any(value.dtype == ir.DataType.BFLOAT16 for value in (*model.graph.inputs, *model.graph.outputs)):
        raise TypeError("NumPy has no bfloat16")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    saved = OnnxModel(model, "").sharing_draws(torch.initial_seed())
    return onnxruntime.InferenceSession(os.fspath(saved), options, ["CPUExecutionProvider"])


def runner(session: Any) -> GraphFunction:
    inputs, outputs = (
        [value.name for value in side] for side in (session.get_inputs(), session.get_outputs())
    )

    def run(feeds: Feeds) -> dict[str, Any]:
        results = session.run(outputs, {name: feeds[name].numpy(force=True) for name in inputs})
        return {
            name: from_bits(result)
            for name, result in zip(outputs, results, strict=True)
            if hasattr(result, "dtype")
        }

    return run


def session_like(session: Any, model: OnnxModel, entry: str | None = None) -> GraphFunction:
    """Another graph under a user's session's settings, and perhaps one more entry."""
    import onnxruntime

    theirs, options = session.get_session_options(), onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = theirs.graph_optimization_level, 4
    options.intra_op_num_threads = torch.get_num_threads()
    entries = dict([entry.split("=")] if entry else [])
    for key in ("session.x64quantprecision", "session.disable_quant_qdq", "session.qdqisint8allowed"):
        with contextlib.suppress(RuntimeError):  # It has no such entry.
            entries.setdefault(key, theirs.get_session_config_entry(key))
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return runner(onnxruntime.InferenceSession(os.fspath(model), options, session.get_providers()))


def model_of(session: Any) -> OnnxModel:
    """The graph that a user's session was made from. Its file may be gone by now."""
    if session._model_path:
        return OnnxModel.read(Path(session._model_path))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(session._model_bytes)
        return OnnxModel(OnnxModel.read(path).ir, "its session's graph")
