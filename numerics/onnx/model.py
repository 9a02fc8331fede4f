"""An ONNX model: a user's file, or a graph that we made from one."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from numerics._support.errors import TargetError, counted, unknown
from numerics._support.files import replacing
from numerics._support.formats.floats import FLOATS, FORMATS, name_of
from numerics._support.ledger import note_read, note_written
from numerics._support.output_kinds import ONNX_MARK, Kind, weights_of
from numerics._support.outputs import check_replaceable, claim
from numerics.model.inputs.tensor_files import converted, from_numpy
from numerics.model.program.nodes import NodeInfo, OnnxOrigin
from numerics.model.program.sample import Sample
from numerics.model.sizing import QUANTISING
from numerics.onnx.ops.dtypes import TORCH_DTYPES
from numerics.onnx.ops.evaluate import Cache, Evaluator
from numerics.onnx.ops.noise import number_draws
from numerics.onnx.pinning import with_shared_draws
from numerics.onnx.places import ExportedFrom, exported_from
from numerics.onnx.reading import read_model

_ONE_FILE = 2**31 - 2**27
"""A protobuf holds 2 GiB. Past this many bytes, the weights get a file of their own."""


class OnnxModel:
    """A parsed ONNX graph, which can be evaluated, and saved for a runtime."""

    def __init__(self, model: ir.Model, name: str, path: Path | None = None) -> None:
        """With no `path`, it is saved when a runtime first asks for its file."""
        self.ir, self.name, self._path = model, name, path
        self.data: set[Path] = set()
        """The files of its external data."""
        self.kept: dict[str, str] = {}
        """The nodes that a conversion kept in another dtype, without casts."""
        self.inputs = {str(value.name): value for value in model.graph.inputs if value.const_value is None}
        self.input_names = list(self.inputs)
        self.cache = Cache()
        self.nodes = {str(node.name): node for node in model.graph.all_nodes()}
        self._draws = bool(number_draws(model))
        self._sharing: dict[int, OnnxModel] = {}

    @classmethod
    def read(cls, path: Path, name: str | None = None) -> Self:
        graph, data = read_model(path)
        note_read(path, *data)
        model = cls(graph, name or str(path), path.absolute())
        model.data = data
        return model

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return type(self).read, (Path(self), self.name)

    def __fspath__(self) -> str:
        if self._path is None:
            self._path = Path(tempfile.mkdtemp(prefix="numerics-"), "model.onnx")
            weakref.finalize(self, shutil.rmtree, self._path.parent, ignore_errors=True)
            self.data = set(self.save(self._path)[1:])
        return str(self._path)

    def save(self, path: Path, kind: Kind | None = None) -> list[Path]:
        """Write the model, with no reference to another's data. Gives the files, its own first."""
        model = _on_views(self.ir.clone())
        model.metadata_props.update({ONNX_MARK: kind.name} if kind else {})
        weights = (
            initializer.const_value for graph in model.graphs() for initializer in graph.initializers.values()
        )
        if sum(weight.nbytes for weight in weights if weight is not None) > _ONE_FILE:
            ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
            return [path, path.with_name(f"{path.name}.data")]
        ir.save(model, path, format="protobuf")
        return [path]

    def write(self, path: Path, kind: Kind) -> list[Path]:
        """`save`, such that each file is replaced whole or not at all."""
        with tempfile.TemporaryDirectory() as folder:
            return copied(self.save(Path(folder, path.name), kind), path, kind)

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> dict[str, Any]:
        return Evaluator(self.ir, self.cache).run(dict(zip(self.input_names, args, strict=False)) | kwargs)

    def sharing_draws(self, seed: int) -> "OnnxModel":
        """What a runtime is given, so that its random numbers are those of our own runs under this seed."""
        if self._draws and seed not in self._sharing:
            self._sharing[seed] = OnnxModel(with_shared_draws(self.ir, seed), self.name)
        return self._sharing.get(seed, self)

    @cached_property
    def dtype(self) -> str:
        weights = (initializer for graph in self.ir.graphs() for initializer in graph.initializers.values())
        declared = (
            torch_dtype_of(value) for value in (*self.inputs.values(), *self.ir.graph.outputs, *weights)
        )
        return narrowest({*map(name_of, declared)})

    @cached_property
    def is_quantised(self) -> bool:
        return any(QUANTISING.search(node.op_type) for node in self.nodes.values())

    def place_of(self, node: ir.Node) -> ExportedFrom:
        return exported_from(str(node.name), node.doc_string or "", node.metadata_props, self._reruns)

    def info_of(self, node: ir.Node) -> NodeInfo:
        module, file, line, _ = self.place_of(node)
        origin = OnnxOrigin(str(node.name), node.op_type)
        return NodeInfo((), module=module or "", file=file, line=line, onnx=origin)

    @cached_property
    def _reruns(self) -> set[str]:
        """`/fc_1` is a second call of `fc`, unless there is no `/fc`, or a weight is named for `fc_1`."""
        scopes = {name.rpartition("/")[0] for name in self.nodes}
        owners = {part for name in self.ir.graph.initializers for part in name.split(".")}
        return {
            scope
            for scope in scopes
            if scope.rpartition("_")[0] in scopes - {""}
            and scope.rpartition("_")[2].isdigit()
            and scope.rpartition("/")[2] not in owners
        }

    def sample_of(self, given: Mapping[int | str, Any], where: str) -> Sample:
        names, found = self.input_names, {}
        for key, value in given.items():
            if isinstance(key, int) and key >= len(names) and str(key) not in names:
                raise TargetError(
                    f"{where} has more inputs than {self.name}, which takes {self._signature()}."
                )
            name = str(key) if str(key) in names or isinstance(key, str) else names[key]
            if name not in names:
                raise TargetError(f"{where}: {unknown('input', name, names)} Rename it there.")
            if name in found:
                raise TargetError(f'{where} has input "{name}" both by place and by name. Remove one.')
            found[name] = self._fitted(name, value, f'{where}: input "{name}"')
        if missing := [name for name in names if name not in found]:
            raise TargetError(
                f"{where} lacks {counted(len(missing), 'input')}: {', '.join(missing[:8])}. "
                f"{self.name} takes {self._signature()}."
            )
        return Sample(tuple(found[name] for name in names))

    def _fitted(self, name: str, value: Any, what: str) -> Tensor:
        if not isinstance(value, Tensor | np.ndarray | np.generic | bool | int | float):
            raise TargetError(f"{what} is a {type(value).__name__}. Give a tensor or an array.")
        tensor = value.detach() if isinstance(value, Tensor) else from_numpy(np.asarray(value))
        if problem := self.misfit(name, tensor):
            raise TargetError(f"{what} {problem}. Give that shape, or export with the dimension left open.")
        return converted(tensor, torch_dtype_of(self.inputs[name]) or tensor.dtype, what, self.name)

    def misfit(self, name: str, tensor: Tensor) -> str | None:
        """How the tensor's shape differs from what the input takes."""
        sizes = sizes_of(self.inputs[name])
        fits = sizes is None or (
            len(sizes) == tensor.ndim and all(a in (-1, b) for a, b in zip(sizes, tensor.shape, strict=True))
        )
        return (
            None
            if fits
            else f"has shape {list(tensor.shape)}, and {self.name} takes {self.inputs[name].shape}"
        )

    def _signature(self) -> str:
        shown = [f"{name} {value.shape or '[]'}" for name, value in self.inputs.items()]
        return ", ".join(shown[:12]) + (" and more" if len(shown) > 12 else "") or "none"


def _on_views(model: ir.Model) -> ir.Model:
    """onnx_ir closes the mapping of each external tensor that it saves, and our weights still use it."""

    def view(tensor: ir.ExternalTensor) -> ir.Tensor[Any]:
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = view(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, view(attribute.value))
    return model


def copied(files: Sequence[Path], path: Path, kind: Kind) -> list[Path]:
    """Put a saved model's files in their place beside `path`, its own last."""
    check_replaceable(path, kind)
    for file in files[1:]:
        claim(path.with_name(file.name), weights_of(path, kind))
    for file in reversed(files):
        with replacing(path.with_name(file.name)) as scratch:
            shutil.copyfile(file, scratch)
        note_written(path.with_name(file.name))
    return [path.with_name(file.name) for file in files]


def torch_dtype_of(value: ir.Value) -> torch.dtype | None:
    """None for anything but a tensor of numbers."""
    code = value.dtype if isinstance(value.type, ir.TensorType) else None
    return None if code is None else TORCH_DTYPES.get(code)


def sizes_of(value: ir.Value) -> list[int] | None:
    """-1 for an open dimension, and None for an open rank."""
    if value.shape is None:
        return None
    return [size if isinstance(size, int) and size >= 0 else -1 for size in value.shape]


def narrowest(dtypes: set[str]) -> str:
    return min(dtypes & set(FLOATS), key=lambda name: FORMATS[name].precision, default="float32")
