"""How each backend is asked about its ops.

A backend needs no file here, and is then asked by trials. To ask it in a better way, add a module with its
name (`_` for `-`) that defines `survey(program, executor) -> Survey`.
"""

import importlib
from collections.abc import Callable

from numerics._errors import NumericsError
from numerics.backends.base import Backend, is_importable
from numerics.backends.execution import Executor
from numerics.coverage.surveys import Survey
from numerics.coverage.trials import try_ops
from numerics.program.graph import Program

Surveyor = Callable[[Program, Executor], Survey]


def surveyor_for(backend: Backend) -> Surveyor:
    if backend.basis != "measured":
        raise NumericsError(
            f"{backend.name} is {backend.basis} and compiles nothing, so it has no op coverage. "
            "Name the backend itself: tensorrt and torch-tensorrt need no GPU for this."
        )
    name = backend.name.replace("-", "_")
    if not (name.isidentifier() and is_importable(f"{__name__}.{name}")):
        return try_ops
    found: Surveyor = importlib.import_module(f"{__name__}.{name}").survey
    return found
