"""Opening the composite ops that torch.export keeps whole."""

from typing import Any

import torch

from numerics._torch import OpOverload, _is_composite


def composite_decompositions() -> dict[Any, Any]:
    """The table that turns each composite op, such as `linear`, into the ops that it calls."""
    defaults = torch.export.default_decompositions()
    return {op: way for op, way in defaults.items() if isinstance(op, OpOverload) and _is_composite(op)}
