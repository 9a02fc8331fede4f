"""The real TensorRT for RTX, with a stand-in for its runtime, which needs a GPU.

test_bindings.py holds the stand-in's classes to the real bindings. A call that TensorRT refuses returns
False or None, and logs why. Undefined behaviour raises `MisuseError`.
"""

import functools
import inspect
import types
import weakref
from pathlib import Path

import numpy as np
import onnx
import tensorrt_rtx as trt
from tensorrt_rtx import DataType, ILogger, IOutputAllocator, TensorFormat, TensorIOMode, TensorLocation

from . import graphs
from .gpu import rule


def load(gpu):
    """The module, and its controls: calls to fail in `refused`, and what was built in `builds`."""
    control = types.SimpleNamespace(refused={}, builds=[], builders=0, plans={}, formats={}, host_code=False)

    def register(plan, model, shapes=None, values=None):
        """Say what a plan computes, since only a GPU could load it."""
        profile = {"shapes": shapes or {}, "values": values or {}}
        control.plans[plan] = graphs.narrowed(model), profile, gpu.name

    def refuse(text, result=False):
        control.logger.log(ILogger.Severity.ERROR, text)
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
            rule(name.startswith("_") or hasattr(type(self), name), f"{name} cannot be set")
            super().__setattr__(name, value)

    class OnnxParser(trt.OnnxParser):
        def parse(self, model, path):
            control.parsed = onnx.load_from_string(model)
            onnx.load_external_data_for_model(control.parsed, str(Path(path).parent))
            return super().parse(model, path)

        def parse_from_file(self, model):
            control.parsed = onnx.load(model)
            return super().parse_from_file(model)

    class Builder(trt.Builder):
        def __init__(self, logger):
            super().__init__(logger)
            control.builders += 1

        def create_optimization_profile(self):
            self.profile = super().create_optimization_profile()
            return self.profile

        def build_serialized_network(self, network, config):
            if (plan := super().build_serialized_network(network, config)) is None:
                return None
            inputs = list(map(network.get_input, range(network.num_inputs)))
            dynamic = [each.name for each in inputs if -1 in tuple(each.shape)]
            shapes = {name: tuple(map(tuple, self.profile.get_shape(name))) for name in dynamic}
            values = {x.name: self.profile.get_shape_input(x.name) for x in inputs if x.is_shape_tensor}
            flags = {name for name, flag in trt.BuilderFlag.__members__.items() if config.get_flag(flag)}
            control.builds.append(
                types.SimpleNamespace(graph=control.parsed.graph, flags=flags, shapes=shapes)
            )
            register(bytes(plan), control.parsed, shapes, values)
            return plan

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
                places, size = graphs.places(shape, control.formats.get(name))
                data = bytes(size * dtype.itemsize)
                if only is None or name in only:
                    data = gpu.read(self._addresses[name], len(data), name not in engine._host, name)
                feed[name] = np.frombuffer(data, dtype)[places.ravel()].reshape(shape)
                rule(
                    not np.delete(np.frombuffer(data, dtype), places.ravel()).any(),
                    f"{name} is not padded with zeros",
                )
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
                        places, size = graphs.places(result.shape, control.formats.get(name))
                        stored = np.zeros(size, result.dtype)
                        stored[places.ravel()] = result.ravel()
                        gpu.write(addresses[name], stored.tobytes(), True, name)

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
            return getattr(DataType, graphs.TYPES[self._values[name].type.tensor_type.elem_type])

        def get_tensor_shape(self, name: str):
            return tuple(graphs.shape_of(self._values[name]))

        def get_tensor_format(self, name: str) -> TensorFormat:
            return getattr(TensorFormat, control.formats.get(name, "LINEAR"))

        def get_tensor_location(self, name: str) -> TensorLocation:
            return TensorLocation.HOST if name in self._host else TensorLocation.DEVICE

        def create_execution_context(self) -> IExecutionContext:
            return IExecutionContext(self)

    class Runtime(Strict):
        def __init__(self, logger: ILogger):
            control.logger, self._allowed = logger, False
            if "Runtime" in control.refused:
                refuse("CUDA initialization failure with error: 35")
                raise TypeError("pybind11::init(): factory function returned nullptr")

        @property
        def engine_host_code_allowed(self):
            return self._allowed

        @engine_host_code_allowed.setter
        def engine_host_code_allowed(self, allowed):
            self._allowed = allowed

        def deserialize_cuda_engine(self, serialized_engine) -> ICudaEngine:
            if (found := control.plans.get(bytes(serialized_engine))) is None:
                return refuse("the magic tag does not match", None)
            if found[2] != gpu.name or control.refused.pop("old plans", False):
                return refuse("the plan was built for another version or device", None)
            if control.host_code and not self._allowed:
                return refuse("the engine holds host code", None)
            return ICudaEngine(self, *found[:2])

    control.register, control.stand_ins = register, [Runtime, ICudaEngine, IExecutionContext]
    module = types.ModuleType("tensorrt_rtx")
    vars(module).update(vars(trt), OnnxParser=OnnxParser, Builder=Builder, Runtime=Runtime)
    return module, control
