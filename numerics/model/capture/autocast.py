"""What autocast does while a model runs: nothing for the truth, and else what it does on a device."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import fx
from torch.export import ExportedProgram

from numerics._support.formats.floats import FORMATS, HALVES, name_of
from numerics._support.formats.precision import Precision
from numerics._support.torch_internals.autocast import (
    CallersAutocast,
    Region,
    autocast_state,
    cuda_lists,
    steering,
)
from numerics._support.torch_internals.graph_edits import copied_graphs, with_graphs
from numerics.model.program.locations import calling_line
from numerics.model.program.nodes import op_of
from numerics.policy.catalog.backends import BUILT_IN, ON_CUDA

_DEFAULTS = {"cpu": torch.bfloat16, "cuda": torch.float16}


@dataclass(frozen=True)
class OwnRegion:
    """A `torch.autocast` in the model's own code that is not switched off."""

    asked: Region
    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"

    def dtype_on(self, device: str) -> str | None:
        """What it lowers ops to on that device, if anything.

        A region for the CPU counts on CUDA too, since it is most often written with `x.device.type`.
        """
        dtype = name_of(self.asked.dtype or _DEFAULTS[device])
        return (
            dtype if self.asked.enabled and self.asked.device in ("cpu", device) and dtype in HALVES else None
        )


@contextlib.contextmanager
def called_under(dtype: str | None) -> Iterator[None]:
    """The autocast that a whole call is made under, if any."""
    with contextlib.ExitStack() as stack:
        for device in ["cpu", *(["cuda"] if torch.cuda.is_available() else [])] if dtype else ():
            stack.enter_context(CallersAutocast(device, getattr(torch, str(dtype))))
        yield


def active_autocast() -> torch.dtype | None:
    """The dtype of the autocast that the caller is in."""
    devices = (value for value in ("cuda", "cpu") if torch.is_autocast_enabled(value))
    return next((dtype for dtype in map(torch.get_autocast_dtype, devices) if name_of(dtype) in HALVES), None)


def has_regions(exported: ExportedProgram) -> bool:
    nodes = (node for module in _graph_modules(exported.graph_module) for node in module.graph.nodes)
    return any(op_of(node) == "higher_order.wrap_with_autocast" and node.args[2] for node in nodes)


def without_dtype_checks(exported: ExportedProgram) -> ExportedProgram:
    """A copy that runs whatever autocast makes of its dtypes."""
    copy = copied_graphs(exported.graph_module)
    for module in _graph_modules(copy):
        for node in list(module.graph.nodes):
            if op_of(node) == "aten._assert_tensor_metadata.default":
                module.graph.erase_node(node)
        module.recompile()
    return with_graphs(exported, copy)


def _graph_modules(root: fx.GraphModule) -> list[fx.GraphModule]:
    return [module for module in root.modules() if isinstance(module, fx.GraphModule)]


def lowest(regions: Iterable[OwnRegion], device: str) -> str | None:
    dtypes = filter(None, (region.dtype_on(device) for region in regions))
    return min(dtypes, key=lambda name: FORMATS[name].precision, default=None)


def device_of(backend: str | None) -> str | None:
    """`cuda` for a backend that runs on a GPU or simulates one. None for one that may run anywhere."""
    if backend and backend.endswith(ON_CUDA):
        return "cuda"
    if backend and backend.startswith("sim:"):
        return "cpu" if backend.startswith("sim:pytorch-cpu") else "cuda"
    facts = BUILT_IN.get(backend or "")
    return None if not (facts and facts.device) else "cpu" if facts.is_eager else "cuda"


class Autocasting:
    """Steers the regions of one run, all of whose tensors are on the CPU.

    A region is lifted by lowering to the model's own dtype. Its code then takes the branches that it takes
    under autocast, and may still mix dtypes.
    """

    def __init__(self, precision: Precision, stored: str) -> None:
        self._device, self._is_lifted = precision.device, precision.autocast is None
        self._wide = getattr(torch, stored if stored in HALVES else "float32")
        self._state = _DEFAULTS[self._device], False
        self._devices = ("cpu", "cuda") if self._is_lifted or self._device == "cuda" else ("cpu",)
        self.regions: dict[OwnRegion, None] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        on_cuda = self._device == "cuda" and not self._is_lifted
        token = CURRENT.set(self)
        try:
            with steering(self._region), cuda_lists() if on_cuda else contextlib.nullcontext():
                yield
        finally:
            CURRENT.reset(token)

    @contextlib.contextmanager
    def lifting(self, lifted: bool) -> Iterator[None]:
        """Lift the regions, or let them take effect again, for one part of the run."""
        before, self._is_lifted = self._is_lifted, lifted
        try:
            with self._in(*self._state, ()):
                yield
        finally:
            self._is_lifted = before

    def _region(self, asked: Region) -> contextlib.AbstractContextManager[None]:
        if asked.enabled is not False and asked.device in _DEFAULTS and not asked.is_callers:
            inherited = self._state[0] if self._state[1] else None
            self.regions[OwnRegion(replace(asked, dtype=asked.dtype or inherited), *calling_line())] = None
        if asked.device not in self._devices:
            return contextlib.nullcontext()
        return self._in(asked.dtype or self._state[0], bool(asked.enabled), {asked.device, self._device})

    @contextlib.contextmanager
    def _in(self, dtype: torch.dtype, enabled: bool, shown_on: Iterable[str]) -> Iterator[None]:
        """The CPU's state does the casting. CUDA's is set as well, for code that asks for it."""
        before, self._state = self._state, (dtype, enabled)
        try:
            with contextlib.ExitStack() as stack:
                for device in {"cpu", *shown_on}:
                    stack.enter_context(
                        autocast_state(device, self._wide if self._is_lifted else dtype, enabled)
                    )
                yield
        finally:
            self._state = before


CURRENT = contextvars.ContextVar[Autocasting]("autocasting")
