"""Check a compiled PyTorch model against float64, under a precision policy.

Names resolve on first use, so that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from numerics._support.errors import NumericsError
from numerics._version import __version__

if TYPE_CHECKING:
    from numerics.comparison.compare import compare
    from numerics.diagnosis.diagnose import diagnose
    from numerics.linting.linter import lint
    from numerics.linting.passes.verify import verify_pass
    from numerics.model.casts.apply_policy import apply_policy
    from numerics.model.casts.patching.patch import patch
    from numerics.model.watching.watch import watch
    from numerics.policy.load import load_policy
    from numerics.reference.judge.assert_close import assert_close
    from numerics.reference.judge.measure import measure
    from numerics.runners.simulation.simulate import simulate

__all__ = [
    "NumericsError",
    "__version__",
    "apply_policy",
    "assert_close",
    "compare",
    "diagnose",
    "lint",
    "load_policy",
    "measure",
    "patch",
    "simulate",
    "verify_pass",
    "watch",
]

_HOMES = {
    "assert_close": "reference.judge.assert_close",
    "compare": "comparison.compare",
    "apply_policy": "model.casts.apply_policy",
    "diagnose": "diagnosis.diagnose",
    "lint": "linting.linter",
    "load_policy": "policy.load",
    "measure": "reference.judge.measure",
    "patch": "model.casts.patching.patch",
    "simulate": "runners.simulation.simulate",
    "verify_pass": "linting.passes.verify",
    "watch": "model.watching.watch",
}


def __getattr__(name: str) -> Any:
    if name in ("passes", "simulation"):
        return importlib.import_module(f"numerics.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'numerics' has no attribute {name!r}")
    return getattr(importlib.import_module(f"numerics.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
