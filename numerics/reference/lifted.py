"""The model's own Python code in float64, for a model whose graph is only one path through it."""

from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.floats import FORMATS, is_wider, name_of
from numerics._support.formats.precision import Precision
from numerics._support.torch_internals import Args, DispatchMode, Kwargs
from numerics.model.capture.copier import Copier
from numerics.model.capture.flat import Flat
from numerics.model.program.state import default_dtype
from numerics.model.target import Target
from numerics.reference.wide import depends_on_format, wide_call, widen


class _Lifting(DispatchMode):
    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        asked = name_of(kwargs.get("dtype"))
        narrows = op is torch.ops.aten._to_copy.default and asked in FORMATS and is_wider(self._dtype, asked)
        if narrows or depends_on_format(op):
            return widen(op(*args, **kwargs))
        args, kwargs = wide_call(op, args, kwargs, None)
        return op(*args, **kwargs)


def lifted_outputs(target: Target) -> dict[str, Tensor]:
    """As in the graph's truth, only a cast to a dtype narrower than the model's own still rounds."""
    flat, lifting = Flat(target, Copier(Precision("float64"))), _Lifting(target.dtype())
    with default_dtype(torch.float64), lifting:
        outputs = flat.named_outputs()
    return widen(outputs)
