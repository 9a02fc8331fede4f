"""Check a compiled PyTorch model against float64, under a precision policy.

Names resolve on first use, so that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from numerics._errors import NumericsError
from numerics._version import __version__

if TYPE_CHECKING:
    from numerics.comparison.asserting import assert_close
    from numerics.comparison.comparing import compare
    from numerics.comparison.measuring import measure
    from numerics.diagnosis.diagnosing import diagnose
    from numerics.linting.linting import lint
    from numerics.passes.verifying import verify_pass
    from numerics.policy.loading import load_policy
    from numerics.rewriting.applying import apply_policy
    from numerics.simulation.simulating import simulate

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
    "simulate",
    "verify_pass",
]

_HOMES = {
    "assert_close": "comparison.asserting",
    "compare": "comparison.comparing",
    "apply_policy": "rewriting.applying",
    "diagnose": "diagnosis.diagnosing",
    "lint": "linting.linting",
    "load_policy": "policy.loading",
    "measure": "comparison.measuring",
    "simulate": "simulation.simulating",
    "verify_pass": "passes.verifying",
}


def __getattr__(name: str) -> Any:
    if name in ("passes", "simulation"):
        return importlib.import_module(f"numerics.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'numerics' has no attribute {name!r}")
    return getattr(importlib.import_module(f"numerics.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
