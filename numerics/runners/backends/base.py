"""The contract of a backend."""

import copy
import importlib.metadata
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import ExportedProgram

from numerics._support.errors import NumericsError
from numerics._support.tensors import copy_of
from numerics._support.worker_process import scratch_folder
from numerics.model.capture.devices import CPU
from numerics.model.program.files import OnnxJob
from numerics.model.program.nodes import reshape_for_view
from numerics.model.program.program import Program, dynamic_shapes
from numerics.model.program.sample import Sample, size_ranges, varying_dims
from numerics.policy.catalog.backends import ON_CUDA, Facts
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.host import host_processor, missing_gpu
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.backends.survey import Survey


@dataclass(frozen=True, eq=False)
class Job:
    """What a backend is asked to build."""

    program: Program
    example: Sample
    """The flat inputs to build it for."""
    options: RuntimeFlags = field(default_factory=RuntimeFlags)
    serves: Sequence[Sample] = ()
    """Inputs of other shapes, which the one compiled form must take too."""
    file: OnnxJob | None = None
    """What a runtime that reads ONNX runs in place of an export. The program then comes with no weights."""

    def ranges(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        return size_ranges([self.example, *self.serves])

    def varying(self) -> tuple[tuple[int, ...], ...]:
        return varying_dims([self.example, *self.serves])

    def exported(self, dense: bool = True, device: torch.device = CPU) -> ExportedProgram:
        """The program as a compiler's front end takes it, on dense inputs or else with their own strides."""
        inputs = tuple(
            tensor.to(device, memory_format=torch.contiguous_format, copy=True)
            if dense
            else copy_of(tensor, device=device)
            for tensor in self.example.tensors
        )
        module = self.program.module_on(device)
        if any(not tensor.is_contiguous() for tensor in self.example.tensors):
            reshape_for_view(module.graph)
            module.recompile()
        open_sizes = dynamic_shapes(self.varying()) if self.serves else None
        return torch.export.export(module, inputs, dynamic_shapes=open_sizes, strict=False)


class BackendError(Exception):
    """A runtime's refusal, already worded for the user, and so reported whole."""


class NotCompiledError(RuntimeError):
    """A backend that may fall back has left a whole program to PyTorch."""


@dataclass(frozen=True)
class Compiled:
    """What a backend has built."""

    run: Callable[..., Sequence[Tensor]]
    ran_dtype: str | None = None
    """The precision that the runtime chose, where that may differ from the program's."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Flags and devices to record with the result."""
    unmodelled: Callable[[], Sequence[str]] = tuple
    """The ops so far that a simulation had no model for."""
    from_cache: bool = False
    narrow_sums: Callable[[], bool] | None = None
    """Whether a product has been summed in 16 bits so far, where that can be known."""


class Backend:
    """A way to run a program. An instance must be picklable unless it runs in the caller's process."""

    name: str
    packages: ClassVar[Mapping[str, str]] = {}
    """The modules that it imports, each with the distribution that holds it."""
    extra: ClassVar[str] = "cpu-backends"
    facts = Facts()
    trial = "by compiling and running the graph, and parts of it where that fails"
    """How `coverage` asks it about a graph."""
    check: Callable[[Job], object] | None = None
    """A cheaper trial than that, which raises on a graph that it refuses."""
    survey: Callable[[Job], Survey] | None = None
    """Its own account of the ops that it takes, which needs no trials."""
    can_move = False
    """Whether it runs wherever the tensors are that it is given."""
    place = CPU
    """Where those are."""
    takes_flags = True
    """Whether the policy then sets torch's flags for CUDA. What the user built keeps the user's."""

    is_inference_only = False
    """Whether it has no backward, though it could be given a traced one."""

    @classmethod
    def named(cls, spec: str) -> Sequence["Backend"]:
        """The backends that `PREFIX:spec` stands for."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        """What reports call it. Policies select it by `name`."""
        return self.name

    @property
    def repeats(self) -> bool:
        """Whether a later call of what it built may go otherwise than the first."""
        return self.facts.compiles

    @property
    def is_on_cuda(self) -> bool:
        return self.place != CPU

    def for_cuda(self) -> "Backend":
        """What stands for it under `--device cuda`. One that names its own device stays as it is."""
        if self.can_move and not self.is_on_cuda:
            moved = copy.copy(self)
            moved.name, moved.place = self.name + ON_CUDA, torch.device("cuda")
            moved.facts = replace(self.facts, follows_flags=self.takes_flags)
            return moved
        if self.is_on_cuda or self.facts.device or self.facts.basis != "measured":
            return self
        raise NumericsError(
            f"{self.label} runs only on the CPU. Leave out the device, and name each backend that is to run "
            f"on CUDA as in inductor{ON_CUDA}."
        )

    def unavailable(self) -> str | None:
        """Why it cannot run here and what to do about it, found without importing its runtime."""
        missing = [name for module, name in self.packages.items() if not is_importable(module)]
        if missing:
            return f'{", ".join(missing)} not installed; pip install "torch-numerics[{self.extra}]"'
        return missing_gpu() if self.is_on_cuda else None

    def versions(self) -> dict[str, str]:
        found = {name: installed_version(name) for name in self.packages.values()}
        return {name: version for name, version in found.items() if version}

    def alternatives(self, program: Program) -> dict[str, "Backend"]:
        """The other ways in which the same backend may run `program`, by name."""
        return {}

    def repro_source(self, options: RuntimeFlags) -> str | None:
        """Source that defines `run(model, inputs)` with only torch and the runtime, for a bug report."""
        return None

    @property
    def repro_device(self) -> str:
        """Where that script puts the model, and makes its tensors."""
        return self.place.type

    def estimate(self, job: Job) -> Survey | None:
        """The ops that it would take, for a machine on which it cannot be loaded."""
        return None

    def load(self) -> None:
        """Import what is needed. Raises `NumericsError` where the backend's name is at fault."""

    def compile(self, job: Job) -> Compiled:
        raise NotImplementedError


class CallableBackend(Backend):
    """A backend that can be called as the model is, with no captured graph in between."""

    wraps = False
    """Whether it is made from the model, and so gets a copy of its own as `shipment.call.model`."""
    casts = False
    """Whether that copy and the samples are cast first. It must then give just what that model does."""
    takes_arguments = False
    """Whether it is handed the sample's own tensors and Python values, so that its writes to them show."""
    shares_draws = False
    """Whether it is called with the truth's random numbers, though no graph of it is seen."""
    keeps_compiles = False
    """Whether the parts that the user has compiled stay so in that copy."""

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        """Build or load it, and give a callable with the model's signature.

        This runs in a worker unless `facts.isolated` is off. The callable returns what the model does, in
        tensors or arrays of any float dtype, or else a dict of its outputs by its own names for them.
        """
        raise NotImplementedError


class AheadOfTime(Backend):
    """A backend whose compiled form is a folder of files, which a later process can load."""

    def build(self, job: Job, folder: Path) -> None:
        """Write the compiled form into `folder`, with no folders inside it."""
        raise NotImplementedError

    def open(self, job: Job, folder: Path) -> Compiled:
        """Load what `build` wrote, and compile nothing. The folder is gone by the time of a run."""
        raise NotImplementedError

    def target(self) -> Mapping[str, Any]:
        """All that the compiled form depends on, but for the program, the options and `versions`."""
        return host_processor()

    def compile(self, job: Job) -> Compiled:
        with scratch_folder() as folder:
            self.build(job, folder)
            return self.open(job, folder)


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False
