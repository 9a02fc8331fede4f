"""The roundings that a policy puts inside an op."""

from numerics._support.formats.rounding import round_to
from numerics._support.tensors import map_tensors
from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments, with_arguments

_ADDENDS = ("bias", "attn_mask", "attn_bias")
_SELF_IS_ADDED = ("aten.addmm", "aten.addmv", "aten.addbmm", "aten.baddbmm")


def round_factors(
    op: OpOverload, args: Args, kwargs: Kwargs, name: str, mode: str = "nearest"
) -> tuple[Args, Kwargs]:
    """The call with the tensors that it multiplies rounded to a format, as TF32 hardware reads them."""
    added = (*_ADDENDS, "self") if str(op).startswith(_SELF_IS_ADDED) else _ADDENDS
    changes = {
        key: map_tensors(
            lambda t: round_to(t.double(), name, mode).to(t.dtype) if t.is_floating_point() else t, value
        )
        for key, value in named_arguments(op, args, kwargs).items()
        if key not in added and value is not None
    }
    return with_arguments(op, args, kwargs, **changes)
