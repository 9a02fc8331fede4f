"""The names and signatures that the adapter uses, against the real bindings of TensorRT 10 and 11."""

import functools
import inspect
import json
import os
import re
import subprocess
import sys

import pytest

from numerics.runners.backends.tensorrt import availability
from numerics.runners.backends.tensorrt.engine import DTYPES
from tests.nvidia_packages import UnavailableError, tensorrt_folder

pytest.importorskip("onnx")
pytest.importorskip("tensorrt_rtx")
from tests.runners.backends.tensorrt.strict import library

VERSIONS = ["10.16.1.11", "11.0.0.114", "11.4.0.106"]
DESCRIBE = """
import json, tensorrt

def describe(value, depth):
    if hasattr(value, "__members__") and isinstance(value, type):
        return {"enum": {name: int(each) for name, each in value.__members__.items()}}
    if isinstance(value, type) and depth:
        names = [name for name in dir(value) if name == "__init__" or name[0] != "_"]
        members = {name: describe(getattr(value, name), depth - 1) for name in names}
        return {"doc": value.__doc__, "members": members}
    return {"doc": value.__doc__, "property": isinstance(value, property)}

print(json.dumps({name: describe(value, 1) for name, value in vars(tensorrt).items() if name[0] != "_"}))
"""
ADAPT = """
import sys, torch
from numerics.runners.backends.base import BackendError
from numerics.runners.backends.tensorrt import log
from numerics.runners.backends.tensorrt import memory

sys.path.insert(0, sys.argv[1])
import tensorrt as trt
kept = log.log_of("tensorrt", "TensorRT")
trt.ILogger.log(kept.logger, trt.ILogger.Severity.ERROR, "through\\nC++")
assert list(kept.errors) == ["through C++"]
assert trt.init_libnvinfer_plugins(kept.logger, "") is False
for kind in (trt.Builder, trt.Runtime):
    try:
        kept.create(kind)
    except BackendError as error:
        print(error)
allocator = memory.output_allocator(trt, torch.device("cpu"))
assert isinstance(allocator, trt.IOutputAllocator)
allocator.notify_shape("y", trt.Dims((2, 0, -1)))
allocator.notify_shape("z", trt.Dims(()))
assert allocator.shapes == {"y": (2, 0, -1), "z": ()}
"""
BUILDING = {
    "Builder": "create_network create_builder_config create_optimization_profile build_serialized_network",
    "OnnxParser": "parse parse_from_file num_errors get_error",
    "ParserError": "code desc node node_name node_operator",
    "INetworkDefinition": "num_inputs get_input",
    "ITensor": "name shape is_shape_tensor",
    "IBuilderConfig": "set_flag clear_flag get_flag add_optimization_profile profiling_verbosity",
    "IOptimizationProfile": "set_shape set_shape_input",
    "IPluginRegistry": "load_library",
    "BuilderFlag": "TF32 STRICT_NANS",
    "NetworkDefinitionCreationFlag": "STRONGLY_TYPED",
    "TensorFormat": "LINEAR",
}
"""What the other tests call on TensorRT for RTX."""
# What each Python type of the stand-in may be called in a real signature.
SPELLINGS = {"int": "int|SupportsInt", "tuple": "tuple|Dims", "list": "list|Sequence", "bytes": "Buffer"}


def folder_of(version):
    try:
        return str(tensorrt_folder(version))
    except UnavailableError as error:
        pytest.skip(str(error))


@functools.cache
def real(version):
    environment = os.environ | {"PYTHONPATH": folder_of(version)}
    return json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE], env=environment))


def overloads(name, doc):
    """Each signature in a docstring: its parameters as (name, type, has a default), and its result."""
    for parameters, result in re.findall(rf"^(?:\d+\. )?{name}\((.*:.*|)\) -> (.*)$", doc, re.MULTILINE):
        pairs = [each.split(": ", 1) for each in re.split(r", (?=\w+: )", parameters) if each]
        yield [(key, kind.partition(" = ")[0], " = " in kind) for key, kind in pairs if key != "self"], result


def fits(annotation, kind):
    if annotation is inspect.Parameter.empty:
        return True
    name = getattr(annotation, "__name__", "None")
    return bool(re.search(rf"\b({SPELLINGS.get(name, name)})\b", kind))


def accepts(name, doc, function):
    signature = inspect.signature(function)
    ours = [each for each in signature.parameters.values() if each.name != "self"]
    return any(
        len(ours) <= len(theirs)
        and all(optional for _, _, optional in theirs[len(ours) :])
        and all(
            a.name == key and fits(a.annotation, kind)
            for a, (key, kind, _) in zip(ours, theirs, strict=False)
        )
        and fits(signature.return_annotation, result)
        for theirs, result in overloads(name, doc)
    )


def differences(ours, theirs, path):
    if theirs is None:
        yield f"{path} does not exist"
    elif isinstance(ours, type):
        constructed = inspect.isfunction(ours.__init__) and "-> None" in theirs["members"]["__init__"]["doc"]
        for name, member in vars(ours).items():
            if name[0] != "_" or (name == "__init__" and constructed):
                yield from differences(member, theirs["members"].get(name), f"{path}.{name}")
    elif inspect.isfunction(ours) and not accepts(path.rpartition(".")[2], theirs["doc"], ours):
        yield f"{path} has another signature: {theirs['doc'][:300]}"
    elif isinstance(ours, property) and not theirs["property"]:
        yield f"{path} is no property"


@pytest.mark.parametrize("version", VERSIONS)
def test_every_name_enum_and_signature_is_real(version):
    theirs = real(version)
    for kind in library.load(gpu=None)[1].stand_ins:
        assert list(differences(kind, theirs[kind.__name__], kind.__name__)) == []
    for owner, names in BUILDING.items():
        assert set(names.split()) <= set(theirs[owner].get("members") or theirs[owner]["enum"])
    assert accepts("parse", theirs["OnnxParser"]["members"]["parse"]["doc"], lambda model, path: None)
    assert set(DTYPES) <= set(theirs["DataType"]["enum"])
    # An allocator's methods are no attributes of its base class, so only the documentation has them.
    for callback in (
        "reallocate_output_async(self, tensor_name, memory, size, alignment, stream)",
        "notify_shape",
    ):
        assert callback in theirs["IOutputAllocator"]["doc"]


def test_a_wrong_name_or_signature_would_be_found():
    class Builder:
        platform_has_tf32 = property()

        def create_network(self, flags: str): ...

        def build_serialized_network(self, network): ...

        def create_builder_config(self) -> bool: ...

    assert len(list(differences(Builder, real(VERSIONS[-1])["Builder"], "Builder"))) == 4


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_the_logger_and_the_allocator_work_on_the_real_classes(version):
    said = subprocess.check_output([sys.executable, "-c", ADAPT, folder_of(version)], text=True).splitlines()
    assert [line.partition(":")[0] for line in said] == [
        "TensorRT could not create a Builder",
        "TensorRT could not create a Runtime",
    ]
    assert all("returned nullptr; through C++" in line for line in said)


def test_bindings_that_cannot_make_a_builder_are_unavailable(monkeypatch):
    monkeypatch.syspath_prepend(folder_of(VERSIONS[-1]))
    assert "returned nullptr" in availability.startup_problem.__wrapped__()
