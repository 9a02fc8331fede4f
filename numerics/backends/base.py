"""The contract of a backend."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from numerics.backends.host import host_processor, scratch_folder
from numerics.program.graph import Program


@dataclass(frozen=True)
class Options:
    """What the policy lets a backend do."""

    tf32_matmul: bool = False
    tf32_convolution: bool = False
    half_accumulation: tuple[str, ...] = ()
    """The dtypes whose matmuls may accumulate in that same dtype."""
    seed: int = 0
    tf32: bool = False
    """For a runtime with one switch: whether every op of the graph that it would reach may have TF32."""


class BackendError(Exception):
    """A runtime's refusal, already worded for the user, and so reported whole."""


@dataclass(frozen=True)
class Compiled:
    run: Callable[..., Sequence[Tensor]]
    ran_dtype: str | None = None
    """The precision that the runtime chose, where that may differ from the program's."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Flags and devices to record with the result."""


class Backend:
    """A way to run a program. An instance must be picklable unless it runs in the caller's process."""

    name: str
    packages: ClassVar[Mapping[str, str]] = {}
    """The modules that it imports, each with the distribution that holds it."""
    extra: ClassVar[str] = "cpu-backends"
    basis = "measured"
    isolated = True
    """Whether it runs in a worker process, where a crash or a hang harms nothing."""
    fuses = True
    """Whether an op may read a wider value than the one that the op before it returns."""
    exports = False
    """Whether a model reaches it only through an exporter, so that it needs torch.export to succeed."""
    compiles = True
    dynamic = False
    """Whether one compile can take all the shapes in a program's `served`."""

    @property
    def label(self) -> str:
        """What reports call it. Policies select it by `name`."""
        return self.name

    def unavailable(self) -> str | None:
        """Why it cannot run here and what to do about it, found without importing its runtime."""
        missing = [name for module, name in self.packages.items() if not is_importable(module)]
        if missing:
            return f'{", ".join(missing)} not installed; pip install "torch-numerics[{self.extra}]"'
        return None

    def versions(self) -> dict[str, str]:
        found = {name: installed_version(name) for name in self.packages.values()}
        return {name: version for name, version in found.items() if version}

    def alternatives(self, program: Program) -> dict[str, "Backend"]:
        """The other ways in which the same backend may run `program`, by name."""
        return {}

    def repro_source(self, options: Options) -> str | None:
        """Source that defines `run(model, inputs)` with only torch and the runtime, for a bug report."""
        return None

    def load(self) -> None:
        """Import what is needed. Raises `NumericsError` where the backend's name is at fault."""

    def compile(self, program: Program, options: Options) -> Compiled:
        raise NotImplementedError


class AheadOfTime(Backend):
    """A backend whose compiled form is a folder of files, which a later process can load."""

    dynamic = True

    def build(self, program: Program, options: Options, folder: Path) -> None:
        """Write the compiled form into `folder`, with no folders inside it."""
        raise NotImplementedError

    def open(self, program: Program, options: Options, folder: Path) -> Compiled:
        """Load what `build` wrote, and compile nothing. The folder is gone by the time of a run."""
        raise NotImplementedError

    def target(self) -> Mapping[str, Any]:
        """All that the compiled form depends on, but for the program, the options and `versions`."""
        return host_processor()

    def compile(self, program: Program, options: Options) -> Compiled:
        with scratch_folder() as folder:
            self.build(program, options, folder)
            return self.open(program, options, folder)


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
