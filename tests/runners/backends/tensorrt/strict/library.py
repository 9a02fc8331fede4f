"""The `tensorrt` module. test_bindings.py holds all that is public here to the real bindings.

A call that TensorRT refuses returns False or None, and logs why. Undefined behaviour raises `MisuseError`.
"""

import enum
import functools
import importlib.machinery
import importlib.util
import inspect
import json
import math
import types
import weakref
from pathlib import Path

import numpy as np
import onnx

from . import graphs
from .gpu import rule

VERSIONS = {10: "10.16.1.11", 11: "11.4.0.106"}


class Plain(enum.Enum):
    """As in the bindings, a member converts to a number and is not one."""

    def __int__(self):
        return self.value


def load(major, gpu):
    """The module, and its controls: calls to fail in `refused`, and what was built in `builds`."""
    control = types.SimpleNamespace(refused={}, builds=[], builders=0, logger=None, plugins=False)

    DataType = Plain("DataType", [*graphs.TYPES.values(), "INT4"])
    BuilderFlag = Plain(
        "BuilderFlag", ["TF32", "STRICT_NANS"], start=major
    )  # Versions number them differently.
    NetworkDefinitionCreationFlag = Plain(
        "NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": int(major == 10)}
    )
    TensorIOMode = Plain("TensorIOMode", {"NONE": 0, "INPUT": 1, "OUTPUT": 2})
    TensorLocation = Plain("TensorLocation", {"DEVICE": 0, "HOST": 1})
    ErrorCode = Plain("ErrorCode", ["UNSUPPORTED_NODE"])
    Levels = Plain("Severity", {"INTERNAL_ERROR": 0, "ERROR": 1, "WARNING": 2, "INFO": 3, "VERBOSE": 4})

    def refuse(text, result=False):
        logger = control.logger()
        rule(logger is not None, "the logger must outlive all that was made with it")
        logger.log(Levels.ERROR, text)
        return result

    def checked(function):
        """Arguments have the annotated types, and a call fails where a test asks for that."""
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*args, **kwargs):
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                kind = signature.parameters[name].annotation
                rule(
                    kind is inspect.Parameter.empty or isinstance(value, kind), f"{function.__name__}: {name}"
                )
            if function.__name__ not in control.refused:
                return function(*args, **kwargs)
            result = refuse(f"planted failure of {function.__name__}", control.refused[function.__name__])
            if isinstance(result, Exception):
                raise result
            return result

        return call

    class Strict:
        def __init_subclass__(cls):
            for name, member in list(vars(cls).items()):
                if inspect.isfunction(member) and not name.startswith("_"):
                    setattr(cls, name, checked(member))

        def __setattr__(self, name, value):
            rule(name.startswith("_"), f"{name} cannot be set")
            super().__setattr__(name, value)

    class ILogger:
        Severity = Levels

        def __init__(self):
            self._initialized = True

        def log(self, severity: Levels, msg: str) -> None:
            raise NotImplementedError

    class Logger(ILogger):
        ERROR, WARNING = Levels.ERROR, Levels.WARNING

        def __init__(self, min_severity: Levels):
            super().__init__()

        def log(self, severity: Levels, msg: str) -> None:
            print(msg)

    class IOutputAllocator:
        def __init__(self):
            self._initialized = True

    def register(logger, maker=None):
        rule(
            isinstance(logger, ILogger) and hasattr(logger, "_initialized"), "a logger calls ILogger.__init__"
        )
        control.logger = control.logger or weakref.ref(logger)  # The first one is kept for good.
        if maker in control.refused:
            refuse("CUDA initialization failure with error: 35")
            raise TypeError("pybind11::init(): factory function returned nullptr")

    @checked
    def init_libnvinfer_plugins(logger, namespace: str) -> bool:
        register(logger)
        control.plugins = True
        return True

    class ITensor(Strict):
        def __init__(self, value, sizes):
            self._value, self._sizes = value, sizes

        name = property(lambda self: self._value.name)
        shape = property(lambda self: graphs.shape_of(self._value))
        is_shape_tensor = property(lambda self: self._value.name in self._sizes)

    class INetworkDefinition(Strict):
        def __init__(self):
            self._model = self._parser = self._path = None

        num_inputs = property(lambda self: len(self._model.graph.input))

        def get_input(self, index: int) -> ITensor:
            return ITensor(self._model.graph.input[index], graphs.shape_inputs(self._model.graph))

    class ParserError(Strict):
        def __init__(self, index, name, operator, text):
            self._facts = index, name, operator, text

        def code(self) -> ErrorCode:
            return ErrorCode.UNSUPPORTED_NODE

        def node(self) -> int:
            return self._facts[0]

        def node_name(self) -> str:
            return self._facts[1]

        def node_operator(self) -> str:
            return self._facts[2]

        def desc(self) -> str:
            return self._facts[3]

    class OnnxParser(Strict):
        def __init__(self, network: INetworkDefinition, logger: ILogger):
            register(logger)
            self._network, self._errors = network, []

        num_errors = property(lambda self: len(self._errors))

        def get_error(self, index: int):
            return self._errors[index]

        def parse_from_file(self, model: str) -> bool:
            rule(control.plugins, "plugins are registered before parsing")
            graph = (loaded := graphs.load(model)).graph
            for index, node in enumerate(graph.node):
                if node.op_type in graphs.UNSUPPORTED:
                    self._errors.append(
                        ParserError(index, node.name, node.op_type, "No importer\nregistered")
                    )
            values = [*graph.input, *graph.output]
            for value in values:
                if value.type.tensor_type.elem_type not in graphs.TYPES:
                    self._errors.append(ParserError(-1, "", "", f"{value.name} has an unsupported type"))
            rule(
                len({each.name for each in values}) == len(values),
                "each input and output is a tensor of its own",
            )
            network = self._network
            network._model, network._parser, network._path = loaded, weakref.ref(self), Path(model)
            network._parsed = not self._errors
            return not self._errors

    class IOptimizationProfile(Strict):
        def __init__(self):
            self._shapes, self._values = {}, {}

        def set_shape(self, input: str, min: tuple, opt: tuple, max: tuple) -> None:
            if not all(a <= b <= c for a, b, c in zip(min, opt, max, strict=True)):
                raise RuntimeError("Shape provided for opt is inconsistent with other shapes.")
            self._shapes[input] = min, opt, max

        def set_shape_input(self, input: str, min: list, opt: list, max: list) -> None:
            self._values[input] = min, opt, max

    class IBuilderConfig(Strict):
        def __init__(self):
            self._flags, self._profile = {BuilderFlag.TF32}, {"shapes": {}, "values": {}}

        def set_flag(self, flag: BuilderFlag) -> None:
            self._flags.add(flag)

        def clear_flag(self, flag: BuilderFlag) -> None:
            self._flags.discard(flag)

        def get_flag(self, flag: BuilderFlag) -> bool:
            return flag in self._flags

        def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
            self._profile = {"shapes": dict(profile._shapes), "values": dict(profile._values)}
            return 0

    class IHostMemory(bytes):
        pass

    class Builder(Strict):
        def __init__(self, logger: ILogger):
            register(logger, "Builder")
            control.builders += 1

        def create_network(self, flags: int) -> INetworkDefinition:
            rule(
                flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED.value, "it must be strongly typed"
            )
            return INetworkDefinition()

        def create_builder_config(self) -> IBuilderConfig:
            return IBuilderConfig()

        def create_optimization_profile(self) -> IOptimizationProfile:
            return IOptimizationProfile()

        def build_serialized_network(
            self, network: INetworkDefinition, config: IBuilderConfig
        ) -> IHostMemory:
            rule(network._model is not None and network._parsed, "the network was not parsed")
            rule(network._parser() is not None and network._path.exists(), "the weights are gone")
            graph, profile = network._model.graph, config._profile
            if set(profile["values"]) != graphs.shape_inputs(graph):
                return refuse("shape inputs, and only they, need values in the profile", None)
            for value in graph.input:
                shape = graphs.shape_of(value)
                for given in profile["shapes"].get(value.name, [shape]):
                    if -1 in given or any(a not in (-1, b) for a, b in zip(shape, given, strict=True)):
                        return refuse(f"the profile does not fit {value.name}", None)
            flags = {flag.name for flag in config._flags}
            control.builds.append(types.SimpleNamespace(graph=graph, flags=flags, **profile))
            header = json.dumps([VERSIONS[major], gpu.name, profile]).encode()
            return IHostMemory(header + b"\n" + network._model.SerializeToString())

    class IExecutionContext(Strict):
        def __init__(self, engine):
            self._engine, self._addresses, self._allocators = weakref.ref(engine), {}, {}
            self._shapes = {name: graphs.shape_of(value) for name, value in engine._inputs.items()}

        def _alive(self):
            engine = self._engine()
            rule(
                engine is not None and engine._runtime() is not None, "the engine and runtime must outlive it"
            )
            return engine

        def _feed(self, only=None):
            engine, feed = self._alive(), {}
            for name, value in engine._inputs.items():
                shape, dtype = self._shapes[name], graphs.dtype_of(value)
                data = bytes(math.prod(shape) * dtype.itemsize)
                if only is None or name in only:
                    data = gpu.read(self._addresses[name], len(data), name not in engine._host, name)
                feed[name] = np.frombuffer(data, dtype).reshape(shape)
            return feed

        def _inferred(self):
            return graphs.evaluate(self._alive()._model, self._feed(only=self._alive()._host))

        def set_input_shape(self, name: str, shape: tuple) -> bool:
            engine = self._alive()
            low, *_, high = engine._profile["shapes"].get(name, [graphs.shape_of(engine._inputs[name])] * 2)
            if len(shape) != len(low) or not all(
                a <= b <= c for a, b, c in zip(low, shape, high, strict=True)
            ):
                return refuse(f"{name} is outside the profile")
            self._shapes[name] = tuple(map(int, shape))
            return True

        def set_tensor_address(self, name: str, memory: int) -> bool:
            rule(name in self._alive()._values, f"no tensor is named {name}")
            rule(memory and memory % 256 == 0, f"{name} is null, or not aligned to 256 bytes")
            self._addresses[name] = memory
            return True

        def set_output_allocator(self, name: str, output_allocator: IOutputAllocator) -> bool:
            rule(hasattr(output_allocator, "_initialized"), "an allocator calls IOutputAllocator.__init__")
            self._allocators[name] = weakref.ref(output_allocator)
            return True

        def _lacking(self):
            unbound = self._alive()._host - set(self._addresses)
            return [name for name, shape in self._shapes.items() if -1 in shape or name in unbound]

        def infer_shapes(self) -> list:
            if lacking := self._lacking():
                return lacking
            for name, (low, _, high) in self._alive()._profile["values"].items():
                values = self._feed(only=[name])[name].ravel()
                if not ((low <= values) & (values <= high)).all():
                    refuse(f"the values of {name} are outside the profile")
                    raise RuntimeError("Error in infer_shapes")
            for name in self._alive()._host & set(self._addresses) - set(self._shapes):
                gpu.write(self._addresses[name], self._inferred()[name].tobytes(), False, name)
            return []

        def get_tensor_shape(self, name: str):
            engine = self._alive()
            shape = self._shapes.get(name, graphs.shape_of(engine._values[name]))
            if -1 not in shape or name in engine._data_dependent or self._lacking():
                return shape
            return self._inferred()[name].shape

        def execute_async_v3(self, stream_handle: int) -> bool:
            engine, stream = self._alive(), gpu.streams[stream_handle]
            rule(stream_handle, "the default stream makes TensorRT synchronise the device")
            rule(stream.seen == gpu.allocations, "the stream did not wait for the inputs to be written")
            bound = set(self._addresses) - engine._data_dependent | set(self._allocators)
            if self._lacking() or set(engine._values) - bound:
                return refuse("a tensor has no shape, address or allocator")
            addresses = dict(self._addresses)
            for name, allocator in self._allocators.items():
                result = graphs.evaluate(engine._model, self._feed())[name]
                for size in (1, result.nbytes + 64)[
                    : 2 * bool(result.size)
                ]:  # An upper bound may come first.
                    addresses[name] = allocator().reallocate_output_async(name, 0, size, 512, stream_handle)
                    if not addresses[name]:
                        return refuse(f"no memory for {name}")
                    rule(addresses[name] % 512 == 0, f"{name} is not aligned as asked")
                allocator().notify_shape(name, result.shape)

            def work():
                for name, result in graphs.evaluate(engine._model, self._feed()).items():
                    if name not in engine._host and result.size and "writing" not in control.refused:
                        gpu.write(addresses[name], result.tobytes(), True, name)

            stream.queue.append(work)
            return True

    class ICudaEngine(Strict):
        def __init__(self, runtime, model, profile):
            self._runtime, self._model, self._profile = weakref.ref(runtime), model, profile
            graph = model.graph
            self._inputs = {value.name: value for value in graph.input}
            # No order of the tensors is promised.
            self._values = {value.name: value for value in reversed([*graph.input, *graph.output])}
            self._host = graphs.shape_inputs(graph) | graphs.size_outputs(graph)
            self._data_dependent = graphs.data_dependent(graph)

        num_io_tensors = property(lambda self: len(self._values))

        def get_tensor_name(self, index: int) -> str:
            return list(self._values)[index]

        def get_tensor_mode(self, name: str) -> TensorIOMode:
            return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

        def get_tensor_dtype(self, name: str) -> DataType:
            return DataType[graphs.TYPES[self._values[name].type.tensor_type.elem_type]]

        def get_tensor_shape(self, name: str):
            return tuple(graphs.shape_of(self._values[name]))

        def get_tensor_location(self, name: str) -> TensorLocation:
            return TensorLocation.HOST if name in self._host else TensorLocation.DEVICE

        def create_execution_context(self) -> IExecutionContext:
            return IExecutionContext(self)

    class Runtime(Strict):
        def __init__(self, logger: ILogger):
            register(logger, "Runtime")

        def deserialize_cuda_engine(self, serialized_engine: bytes) -> ICudaEngine:
            header, _, model = serialized_engine.partition(b"\n")
            version, device, profile = json.loads(header)
            if (version, device) != (VERSIONS[major], gpu.name) or control.refused.pop("old plans", False):
                return refuse("the plan was built for another version or device", None)
            return ICudaEngine(self, onnx.load_from_string(model), profile)

    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("tensorrt", None))
    classes = {
        name: each for name, each in locals().items() if isinstance(each, type) and name == each.__name__
    }
    del classes["Strict"]
    vars(module).update(classes, init_libnvinfer_plugins=init_libnvinfer_plugins, __version__=VERSIONS[major])
    return module, control
