"""From a file to a graph that is sorted, has no functions, and has a name for everything."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from numerics._support.errors import TargetError, is_out_of_memory, summarize

NAMELESS = "numerics.nameless"
"""In the `meta` of a node that had no name in its file."""
_AGAIN = "Export or download it again."


def read_model(path: Path) -> tuple[ir.Model, set[Path]]:
    """The model, and the files that hold its external data, which is mapped at first use."""
    if not path.is_file():
        raise TargetError(f"there is no file {path}. Check the path.")
    try:
        model = ir.load(path.absolute(), format="protobuf")
        if not (model.opset_imports and model.graph.outputs):
            raise ValueError("it lacks a graph or an opset")
        data = set(_external_data(model, path))
        if model.functions:
            InlinePass()(model)
        model.graph.sort()
    except TargetError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise TargetError(f"{path} is not a whole ONNX model ({summarize(error, 160)}). {_AGAIN}") from error
    name_all(model)
    for node in model.graph.all_nodes():
        if lost := next((value for value in node.inputs if value and value.graph is None), None):
            raise TargetError(f'{path}: nothing gives "{lost.name}", which {node.name} reads. {_AGAIN}')
    return model, data


def name_all(model: ir.Model) -> None:
    """Make the names of nodes and values unique. A nameless node is called by its type and its place."""
    for place, node in enumerate(model.graph.all_nodes()):
        if not node.name:
            node.name, node.meta[NAMELESS] = f"{node.op_type}_{place}", True
    NameFixPass()(model)


def _external_data(model: ir.Model, path: Path) -> Iterator[Path]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = tensor = _checked(value.const_value, path)
                yield Path(tensor.path)
        for attribute in [item for node in graph for item in node.attributes.values()]:
            if isinstance(attribute.value, ir.ExternalTensor):
                yield Path(_checked(attribute.value, path).path)


def _checked(tensor: ir.ExternalTensor, path: Path) -> ir.ExternalTensor:
    """A download cache links a model and its data into one other folder, which is then the model's."""
    folder = path.absolute().parent
    data, homes = (folder / tensor.location).resolve(), (folder.resolve(), path.resolve().parent)
    home = next((file for file in homes if data.is_relative_to(file)), None)
    about = f'{path}: the weights of "{tensor.name}" are in {tensor.location}'
    if home is None:
        raise TargetError(f"{about}, outside the model's folder. Save the model with its data beside it.")
    if not data.is_file():
        raise TargetError(f"{about}, which is missing. Put that file beside the model.")
    if data.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise TargetError(f"{about}, which is cut short. {_AGAIN}")
    place = str(data.relative_to(home)), tensor.offset, tensor.length
    return ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=tensor.name or "", base_dir=home)
