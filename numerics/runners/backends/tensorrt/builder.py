"""From a program to a serialized engine: ONNX, a strongly typed network, and the builder."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numerics.runners.backends.base import Job
from numerics.runners.backends.onnx_export import export_onnx, input_index
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.backends.tensorrt.log import Log

_SHOWN = 5


@dataclass(frozen=True)
class Parsed:
    """A network that the ONNX parser has filled, with what must outlive it."""

    builder: Any
    network: Any
    parser: Any
    """It owns the network's weights, so it must outlive the build."""
    outputs: list[str]
    """The ONNX name of each of the program's outputs."""


def parse(trt: Any, log: Log, job: Job, folder: Path) -> Parsed:
    """The weights are in a file of their own, and `folder` must last until the build is over."""
    path = export_onnx(job, folder)
    outputs = list(job.file.outputs) if job.file else _output_names(path)
    builder = _builder(trt, log)
    # The flag's number differs between versions. From 11 on every network is strongly typed.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = log.need(builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, log.logger)
    if not parser.parse_from_file(str(path)):
        errors = [_described(parser.get_error(index)) for index in range(parser.num_errors)]
        more = ([f"and {len(errors) - _SHOWN} more"]) if (len(errors) > _SHOWN) else []
        raise log.failure("parse the ONNX graph", *errors[:_SHOWN], *more)
    return Parsed(builder, network, parser, outputs)


@functools.cache
def _builder(trt: Any, log: Log) -> Any:
    """One serves every job of a process, since making it loads the kernel library, which takes seconds."""
    return log.create(trt.Builder)


def _output_names(path: Path) -> list[str]:
    import onnx

    return [value.name for value in onnx.load(path, load_external_data=False).graph.output]


def _described(error: Any) -> str:
    where = f"{error.node_operator()} node {error.node_name()}: " if error.node() >= 0 else ""
    return f"{where}{' '.join(error.desc().split())} ({error.code().name})"


def wanted_flags(trt: Any, options: RuntimeFlags) -> dict[str, bool]:
    """TF32 is on unless it is cleared. Without STRICT_NANS, `0 * x` may be folded and hide a NaN."""
    flags = {"TF32": options.tf32, "STRICT_NANS": True}
    return {name: on for name, on in flags.items() if hasattr(trt.BuilderFlag, name)}


def shape_values(job: Job, name: str) -> list[list[int]]:
    """The least, the usual and the greatest values of an input that TensorRT reads as sizes."""
    index = input_index(job, name)
    rows = [list(map(int, sample.tensors[index].flatten().tolist())) for sample in (job.example, *job.serves)]
    columns = list(zip(*rows, strict=True))
    return [list(map(min, columns)), rows[0], list(map(max, columns))]


def build(trt: Any, log: Log, parsed: Parsed, job: Job) -> tuple[Any, dict[str, Any]]:
    """The plan, and what running it needs to know."""
    config = log.need(parsed.builder.create_builder_config(), "create a builder configuration")
    flags = wanted_flags(trt, job.options)
    for name, on in flags.items():
        flag = getattr(trt.BuilderFlag, name)
        (config.set_flag if on else config.clear_flag)(flag)
        log.need(config.get_flag(flag) == on, f"turn {name} {'on' if on else 'off'}")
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
    ranges = job.ranges()
    try:
        for name in dynamic:
            low, high = ranges[input_index(job, name)]
            profile.set_shape(name, low, job.example.shapes[input_index(job, name)], high)
        for name, values in sizes.items():
            profile.set_shape_input(name, *values)
    except RuntimeError as error:
        raise log.failure(f"take the range of {name}", str(error)) from None
    log.need(config.add_optimization_profile(profile) >= 0, "add the optimization profile")
    return sizes
