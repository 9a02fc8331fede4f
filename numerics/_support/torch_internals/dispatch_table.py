"""The kernels that a CUDA build of torch has, whichever build is installed.

A CPU build's dispatcher knows no CUDA kernel, but each wheel carries the table that all builds are made from.
"""

import functools
import re
from importlib import resources

import torch
from torch._ops import OpOverload

_KEYS = re.compile(r"^    (\w[\w, ]*): ", re.MULTILINE)
_DELEGATE = re.compile(r"^  structured_delegate: (\S+)", re.MULTILINE)
_LAYOUTS = ("", "Sparse", "SparseCsr", "Quantized", "NestedTensor", "Mkldnn")
_COMPOSITE = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


@functools.cache
def _entries() -> dict[str, str]:
    table = resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml")
    return {entry.partition("(")[0]: entry for entry in table.read_text("utf-8").split("\n- func: ")[1:]}


def _aten_keys(name: str) -> set[str]:
    entry = _entries().get(name, "")
    keys = {key.strip() for line in _KEYS.findall(entry) for key in line.split(",")}
    return keys.union(*map(_aten_keys, _DELEGATE.findall(entry)))


def cpu_only_keys(op: OpOverload) -> frozenset[str]:
    """The op's dispatch keys, such as `SparseCPU`, that have no twin for CUDA.

    For an op from outside ATen, this says only what the installed build has registered.
    """
    if op.namespace == "aten":
        keys = _aten_keys(op.name().removeprefix("aten::"))
    elif torch._C._dispatch_has_kernel(op.name()):
        known = [f"{layout}{device}" for layout in _LAYOUTS[:-1] for device in ("CPU", "CUDA")]
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        keys = set(filter(has_kernel, (*known, *_COMPOSITE)))
    else:
        keys = set()
    if keys.intersection(_COMPOSITE):
        return frozenset()
    return frozenset(f"{name}CPU" for name in _LAYOUTS if f"{name}CPU" in keys and f"{name}CUDA" not in keys)


def cpu_key(tensor: torch.Tensor) -> str:
    """The dispatch key that picks a CPU tensor's kernel."""
    if tensor.is_quantized:
        return "QuantizedCPU"
    if tensor.is_nested:
        return "NestedTensorCPU"
    if tensor.is_mkldnn:
        return "MkldnnCPU"
    return {torch.strided: "CPU", torch.sparse_coo: "SparseCPU"}.get(tensor.layout, "SparseCsrCPU")


def is_default_generator(generator: torch.Generator) -> bool:
    """Whether it is the CPU's own, which reaches a dispatch mode in a new wrapper."""
    return bool(generator._cdata == torch.default_generator._cdata)  # type: ignore[attr-defined]
