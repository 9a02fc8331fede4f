"""Which ATen ops a call of one of torch's functions stands for."""

import functools

import torch

from numerics._support.torch_internals import may_alias
from numerics.policy.ops import lineage, op_class

_CASTS = frozenset(("to", "type", "type_as", "float", "double", "half", "bfloat16"))
_INDEXING = ("select", "slice", "index", "unsqueeze")
_OTHER_NAMES = {
    "__getitem__": _INDEXING,
    "__setitem__": ("copy", "index_put", "fill", *_INDEXING),
    "__rsub__": ("rsub",),
    "__rdiv__": ("reciprocal", "mul"),
    "__rtruediv__": ("reciprocal", "mul"),
    "__truediv__": ("div",),
    "__itruediv__": ("div",),
    "__floordiv__": ("floor_divide",),
    "__rfloordiv__": ("floor_divide",),
    "__ifloordiv__": ("floor_divide",),
    "__mod__": ("remainder",),
    "__rmod__": ("remainder",),
    "__imod__": ("remainder",),
    "__invert__": ("bitwise_not",),
    "T": ("numpy_T",),
    "mT": ("mT",),
    **dict.fromkeys(_CASTS, ("to",)),
}
_IN_PLACE = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or")
)
_QUERIES = frozenset(("size", "dim", "numel", "stride", "storage_offset", "element_size", "device", "data"))
"""ATen has ops of these names, which no graph holds."""


@functools.cache
def named_ops(name: str) -> tuple[str, ...]:
    """The ops that a function or method of this name runs. Empty where the name does not tell."""
    if name in _OTHER_NAMES:
        return tuple(f"aten.{text}" for text in _OTHER_NAMES[name])
    if name in _QUERIES or name.startswith("is_") or name == "norm":  # torch.norm picks one of several.
        return ()
    plain = name.strip("_") if name.endswith("__") else name.removesuffix("_")
    spellings = [name, plain, plain[1:]] if name.endswith("__") else [plain]
    known = (spelling for spelling in spellings if op_class(f"aten.{spelling}"))
    if found := next(known, None):
        return (f"aten.{found}",)
    return (f"aten.{plain}",) if hasattr(getattr(torch.ops.aten, plain, None), "overloads") else ()


def writes(name: str) -> bool:
    """Whether a function of this name changes its first argument."""
    return name in _IN_PLACE or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def kind_of(op: str) -> str:
    """How the op treats dtypes: `cast`, `view`, `carrier`, `product`, or else `other`."""
    if op in ("aten.to", "aten._to_copy"):
        return "cast"
    if op_class(op) in ("movement", "cast", "random"):
        packet = getattr(torch.ops.aten, lineage(op)[0].removeprefix("aten."))
        is_view = any(
            may_alias(getattr(packet, overload)) for overload in packet.overloads() if "out" not in overload
        )
        return "view" if is_view and op_class(op) == "movement" else "carrier"
    return "product" if op_class(op) in ("matmul", "convolution", "attention", "norm") else "other"
