"""From a program to a serialized engine: ONNX, a strongly typed network, and the builder."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numerics.runners.backends.base import BackendError, Job
from numerics.runners.backends.onnx_export import export_onnx, input_index
from numerics.runners.backends.tensorrt.log import Log, tidied
from numerics.runners.backends.tensorrt_flags import build_flags

_SHOWN = 5
_PLAINER = {"false": "the parser does not support this op"}
"""Its whole description of an op that it knows and lacks."""


class RefusedNodesError(BackendError):
    """The parser's refusal of a graph."""

    def __init__(self, message: str, nodes: dict[str, str]) -> None:
        super().__init__(message)
        self.nodes = nodes
        """Its reason for each node that it names."""


@dataclass(frozen=True)
class Parsed:
    """A network that the ONNX parser has filled, with what must outlive it."""

    builder: Any
    network: Any
    parser: Any
    """It owns the network's weights, so it must outlive the build."""
    outputs: list[str]
    """The ONNX name of each of the program's outputs."""


def parse(log: Log, job: Job, folder: Path) -> Parsed:
    """The weights are in a file of their own, and `folder` must last until the build is over."""
    import onnx

    path, trt, builder = export_onnx(job, folder), log.trt, _builder(log)
    model = onnx.load(path, format="protobuf", load_external_data=False)
    _declare_ranks(model.graph, job)
    # The flag's number differs between versions. From 11 on every network is strongly typed.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = log.need(builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, log.logger)
    if not parser.parse(model.SerializeToString(), str(path)):
        raise _refusal(log, [parser.get_error(index) for index in range(parser.num_errors)])
    outputs = list(job.file.outputs) if job.file else [value.name for value in model.graph.output]
    return Parsed(builder, network, parser, outputs)


@functools.cache
def _builder(log: Log) -> Any:
    """One serves every job of a process, since making it loads the kernel library, which takes seconds."""
    return log.create(log.trt.Builder)


def _declare_ranks(graph: Any, job: Job) -> None:
    """A cut of a file may have inputs with no shape, which the parser would take for scalars."""
    for value in graph.input if job.file else ():
        if job.file and value.name in job.file.inputs and not value.type.tensor_type.HasField("shape"):
            shape = value.type.tensor_type.shape
            shape.SetInParent()
            for low, high in zip(*job.ranges()[input_index(job, value.name)], strict=True):
                shape.dim.add(dim_value=low if low == high else None)


def _refusal(log: Log, errors: list[Any]) -> BackendError:
    nodes, said = dict[str, str](), []
    for error in errors:
        text = tidied(error.desc())
        reason = f"{_PLAINER.get(text, text)} ({error.code().name})"
        if error.node() >= 0:
            nodes.setdefault(error.node_name(), reason)
            reason = f"{' node '.join(filter(None, [error.node_operator(), error.node_name()]))}: {reason}"
        said.append(reason)
    if said:
        log.clear()  # It only repeats them.
    more = [f"and {len(said) - _SHOWN} more"] if len(said) > _SHOWN else []
    return RefusedNodesError(str(log.failure("parse the ONNX graph", *said[:_SHOWN], *more)), nodes)


def shape_values(job: Job, name: str) -> list[list[int]]:
    """The least, the usual and the greatest values of an input that TensorRT reads as sizes."""
    index = input_index(job, name)
    rows = [list(map(int, sample.tensors[index].flatten().tolist())) for sample in (job.example, *job.serves)]
    columns = list(zip(*rows, strict=True))
    return [list(map(min, columns)), rows[0], list(map(max, columns))]


def build(log: Log, parsed: Parsed, job: Job, detailed: bool = False) -> tuple[Any, dict[str, Any]]:
    """The plan, and what running it needs to know. With `detailed`, the log lists the kernels."""
    trt, flags = log.trt, build_flags(job.options)
    config = log.need(parsed.builder.create_builder_config(), "create a builder configuration")
    for name, on in flags.items():
        if (flag := getattr(trt.BuilderFlag, name, None)) is not None:
            (config.set_flag if on else config.clear_flag)(flag)
        log.need((flag is not None and config.get_flag(flag)) == on, f"turn {name} {'on' if on else 'off'}")
    if detailed:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    sizes = _add_profile(log, parsed, config, job)
    plan = log.need(parsed.builder.build_serialized_network(parsed.network, config), "build the engine")
    return plan, {"outputs": parsed.outputs, "flags": flags, "shape_inputs": sizes}


def _add_profile(log: Log, parsed: Parsed, config: Any, job: Job) -> dict[str, list[list[int]]]:
    network = parsed.network
    inputs = [log.need(network.get_input(index), "find an input") for index in range(network.num_inputs)]
    sizes = {value.name: shape_values(job, value.name) for value in inputs if value.is_shape_tensor}
    dynamic = [value.name for value in inputs if -1 in tuple(value.shape)]
    if not (sizes or dynamic):
        return {}
    profile = log.need(parsed.builder.create_optimization_profile(), "create an optimization profile")
    try:
        for name in dynamic:
            profile.set_shape(name, *_shapes(job, input_index(job, name)))
        for name, values in sizes.items():
            profile.set_shape_input(name, *values)
    except (RuntimeError, ValueError) as error:
        raise log.failure(f"take the range of {name}", str(error)) from None
    log.need(config.add_optimization_profile(profile) >= 0, "add the optimization profile")
    return sizes


def _shapes(job: Job, index: int) -> list[tuple[int, ...]]:
    """The least, the usual and the greatest shape of an input. In ONNX a complex number is a pair."""
    (low, high), usual = job.ranges()[index], job.example.tensors[index]
    return [(*shape, *[2] * usual.is_complex()) for shape in (low, usual.shape, high)]
