"""Torch-TensorRT's dynamo path, which builds engines for the ops it knows and leaves the rest to PyTorch."""

import inspect
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, fx, nn

from numerics._support.errors import counted
from numerics._support.tensors import results_of
from numerics.model.program.nodes import is_op, is_work, op_of
from numerics.policy.catalog.backends import BUILT_IN
from numerics.policy.ops import op_class
from numerics.runners.backends.base import (
    Backend,
    BackendError,
    Compiled,
    Job,
    NotCompiledError,
    is_importable,
)
from numerics.runners.backends.cuda_flags import set_flags
from numerics.runners.backends.host import missing_gpu
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.backends.survey import MEASURED, Survey, steps_of
from numerics.runners.backends.tensorrt_flags import PRODUCTS, computes
from numerics.runners.backends.torch_tensorrt.device_export import dense_copies, exported_on
from numerics.runners.backends.torch_tensorrt.op_table import NO_CONVERTER, estimate
from numerics.runners.backends.torch_tensorrt.partitions import describe, engines_of, joined, segment_of

REPRO = """\
def run(model, inputs):
    import torch_tensorrt

    inputs = tuple(tensor.cuda().contiguous() for tensor in inputs)
    exported = torch.export.export(model.cuda(), inputs)
    return torch_tensorrt.dynamo.compile(exported, arg_inputs=inputs, **{!r})(*inputs)"""

_INSTEAD = "--backend sim:torch-tensorrt simulates it on the CPU"
_WHERE_KNOWN = {
    "use_explicit_typing": True,
    "enable_autocast": False,
    "decompose_attention": False,
    "use_fast_partitioner": True,
    "pass_through_build_failures": True,
    "cache_built_engines": False,
    "reuse_cached_engines": False,
}
"""Settings that only some releases have. A release that lacks one behaves as is wanted here."""


def settings_for(options: RuntimeFlags) -> dict[str, Any]:
    """The settings that every release must take."""
    return {
        "min_block_size": 1,
        "disable_tf32": not options.tf32,
        "use_fp32_acc": "float16" not in options.half_accumulation,
        "truncate_double": True,
    }


def _departures(job: Job) -> list[str]:
    """The settings that a user's own compile needs in order to compute as ours does."""
    settings = settings_for(job.options)
    reaches = {
        "disable_tf32": computes(job.program, PRODUCTS, "float32"),
        "use_fp32_acc": computes(job.program, ("matmul",), "float16"),
    }
    return [f"{name}=True" for name, matters in reaches.items() if matters and settings[name]]


class Compilation:
    """One program on its way through the installed `torch_tensorrt.dynamo.compile`."""

    def __init__(self, job: Job, device: torch.device) -> None:
        import torch_tensorrt

        self._compile: Callable[..., fx.GraphModule] = torch_tensorrt.dynamo.compile
        self._known = inspect.signature(self._compile).parameters
        self.settings = settings_for(job.options) | {
            k: v for k, v in _WHERE_KNOWN.items() if k in self._known
        }
        # The function takes any keyword and ignores those that it does not know.
        if lost := [k for k in (*self.settings, "arg_inputs", "device", "dryrun") if k not in self._known]:
            raise BackendError(
                f"Torch-TensorRT {torch_tensorrt.__version__} has no option {', '.join(lost)}, "
                "and would ignore it. Install the release that matches this torch"
            )
        self._device = device
        self._exported, self._inputs = exported_on(job, device)

    def dry_run(self) -> fx.Graph:
        """The lowered graph, with the engine that each node would be in."""
        return joined(self._call(dryrun=True))

    def build(self) -> fx.GraphModule:
        # The shared timing cache would make a result depend on what ran before it, and beside it.
        with tempfile.TemporaryDirectory() as folder:
            private = {"timing_cache_path": str(Path(folder) / "timings")}
            return self._call(dryrun=False, **{k: v for k, v in private.items() if k in self._known})

    def _call(self, **more: Any) -> fx.GraphModule:
        settings = self.settings | more
        return self._compile(self._exported, arg_inputs=self._inputs, device=self._device, **settings)


class TorchTensorRT(Backend):
    """The `torch-tensorrt` backend."""

    name = "torch-tensorrt"
    facts = BUILT_IN[name]
    repro_device = "cuda"
    packages: ClassVar = {"torch_tensorrt": "torch-tensorrt", "tensorrt": "tensorrt"}

    def unavailable(self) -> str | None:
        reason = missing_gpu()
        if not is_importable("torch_tensorrt"):  # No extra can name the release that matches torch's.
            release = ".".join(torch.__version__.split(".")[:2])
            install = f'torch-tensorrt not installed; pip install "torch-tensorrt=={release}.*"'
            reason = f"{install}, and {reason}" if reason else install
        return reason and f"{reason}. {_INSTEAD}"

    def repro_source(self, options: RuntimeFlags) -> str | None:
        return REPRO.format(settings_for(options))

    def load(self) -> None:
        try:
            import torch_tensorrt  # noqa: F401
        except Exception as error:  # Missing libraries raise a plain Exception.
            cause = " ".join(str(error).split())[:250]
            raise BackendError(f"torch_tensorrt cannot be imported ({cause}). {_INSTEAD}") from None

    def device(self) -> tuple[torch.device, str]:
        """The device to run on, and its name."""
        return torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name()

    def survey(self, job: Job) -> Survey:
        """Ask its own dry run."""
        import torch_tensorrt

        def refusal(node: fx.Node) -> str | None:
            if segment_of(node) is not None:
                return None
            has_converter = node.target in torch_tensorrt.dynamo.conversion.DYNAMO_CONVERTERS
            return "its converter refuses this call" if has_converter else NO_CONVERTER

        graph = Compilation(job, self.device()[0]).dry_run()
        method = f"by the dry run of Torch-TensorRT {torch_tensorrt.__version__}"
        segments = describe(graph, job.program)["segments"]
        return Survey(
            steps_of(list(graph.nodes), refusal), MEASURED, method, falls_back=True, segments=segments
        )

    def estimate(self, job: Job) -> Survey:
        return estimate(job)

    def compile(self, job: Job) -> Compiled:
        # The ops that fall back are PyTorch's, and a policy's room for TensorRT's sums is not theirs.
        (device, name), flags = self.device(), set_flags(replace(job.options, half_accumulation=()))
        compilation = Compilation(job, device)
        lowered = compilation.dry_run()
        _check_taken(lowered)
        details = describe(lowered, job.program)
        module = compilation.build()
        ran = _watch_engines(module, details["segments"])

        def run(*inputs: Tensor) -> list[Tensor]:
            ran.clear()
            outputs = [result.cpu() for result in results_of(module(*dense_copies(inputs, device)))]
            if len(ran) < details["segments"]:
                raise BackendError(f"only {len(ran)} of its {details['segments']} TensorRT engines ran")
            return outputs

        details |= {"device": name, "cuda": torch.version.cuda, "settings": compilation.settings, **flags}
        details["build_with"] = _departures(job)
        return Compiled(run, "float32" if job.program.dtype == "float64" else None, details)


def _computes(node: fx.Node) -> bool:
    op = op_of(node)
    moves = op in ("aten._reshape_copy.default", "prims.broadcast_in_dim.default", "aten.sym_size.int")
    return is_op(node) and not moves and op_class(op) not in ("movement", "cast")


def _check_taken(lowered: fx.Graph) -> None:
    """Engines that only move data around PyTorch's arithmetic would have PyTorch judged in their name."""
    work = list(filter(is_work, lowered.nodes))
    computing = list(filter(_computes, work)) or work
    if all(segment_of(node) is None for node in computing):
        left = ", ".join(dict.fromkeys(map(op_of, computing)))
        raise NotCompiledError(
            f"no TensorRT engine computes anything, and PyTorch would run {left}. See `numerics coverage`"
            if left
            else "the graph folds to constants, so no TensorRT engine would run"
        )


def _watch_engines(module: fx.GraphModule, planned: int) -> set[nn.Module]:
    """A set to which each engine adds itself when it runs."""
    # A part that was not built stays a graph module, under an engine's name.
    engines = [inner for inner in engines_of(module).values() if not isinstance(inner, fx.GraphModule)]
    if len(engines) != planned:
        raise BackendError(
            f"Torch-TensorRT planned {counted(planned, 'engine')} and built {len(engines)}, "
            "so PyTorch would run in their place. Run with -v for its log"
        )
    ran: set[nn.Module] = set()
    for engine in engines:
        engine.register_forward_hook(lambda called, *_: ran.add(called))
    return ran
