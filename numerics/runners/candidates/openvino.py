"""`F.xml`: an OpenVINO model, run on the CPU at the declared precision."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import NumericsError
from numerics._support.tensors import identical
from numerics.model.capture.eager import run_eagerly
from numerics.model.program.outputs import is_state
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.openvino import OpenVino, runnable, settings
from numerics.runners.candidates.base import Candidate
from numerics.runners.candidates.feed import Feed, Port

_DTYPES = {
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "bf16": torch.bfloat16,
    "boolean": torch.bool,
}


class OpenVinoFile(Candidate):
    """A candidate that is a saved OpenVINO model."""

    facts = Facts(exposes=False, narrows_64_bits=True, exact_division=OpenVino.facts.exact_division)
    packages = OpenVino.packages

    def __init__(self, spec: str) -> None:
        self.name, self._path = spec, Path(spec).absolute()

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        import openvino

        core = openvino.Core()
        try:
            model = core.read_model(self._path)
        except RuntimeError as error:
            cause = " ".join(
                line for line in str(error).splitlines() if not line.startswith("Exception from")
            )
            raise NumericsError(
                f"{self.name} is not a whole OpenVINO model ({cause.strip()[:240]}). Save it with "
                f"openvino.save_model, and keep {self._path.stem}.bin beside it."
            ) from error
        ours = request.named(request.target.sample)
        ports = {
            next((name for name in ours if name in port.names), _name(port, f"argument {index}")): Port(
                _shape(port.partial_shape), _DTYPES.get(port.element_type.get_type_name())
            )
            for index, port in enumerate(model.inputs)
        }
        feed = Feed(request, ports, self.name)
        keeps_state = bool(model.get_variables()) and _has_state(request)
        compiled = runnable(
            core.compile_model(model, "CPU", settings(request.dtype, core)), range(len(ports)), keeps_state
        )
        names = [_name(port, f"output[{index}]") for index, port in enumerate(model.outputs)]
        names = [f"output[{at}]" if name in names[:at] else name for at, name in enumerate(names)]

        def run(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
            return dict(zip(names, compiled.run(*feed(args, kwargs).values()), strict=True))

        run.ran_dtype = compiled.ran_dtype  # type: ignore[attr-defined]
        return run


def _has_state(request: BuildRequest) -> bool:
    """Whether the target goes on from its last call: it writes to its weights, or a second call differs."""
    first = run_eagerly(request.target, request.seed)
    if any(map(is_state, first.effects.written)):
        return True
    second = run_eagerly(replace(request.target, model=first.model), request.seed)
    return not all(identical(output, second.outputs.get(name)) for name, output in first.outputs.items())


def _name(port: Any, otherwise: str) -> str:
    """The converter also leaves numbers among a port's names, which say nothing of its place."""
    return min((name for name in port.names if not name.isdigit()), default=otherwise)


def _shape(shape: Any) -> list[int] | None:
    return [size.get_length() if size.is_static else -1 for size in shape] if shape.rank.is_static else None
