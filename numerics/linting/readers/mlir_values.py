"""MLIR's types, constants and locations, read from their text, which every release prints alike."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from numerics._support.saved_frames import users_frame
from numerics.linting.view import NOWHERE, Place, Shape

_FLOATS = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    "f8E5M2": "float8_e5m2",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2FNUZ": "float8_e5m2fnuz",
    "f8E4M3FNUZ": "float8_e4m3fnuz",
}
_NUMBERS = {"!torch.int": "int64", "!torch.bool": "bool", "index": "int64", "i1": "bool"}
_TORCH_TENSOR = re.compile(r"!torch\.v?tensor(?:<(?:\*|\[(.*?)\]),\s*(.*?)(?:,.*)?>)?")
_SHAPED = re.compile(r"(?:tensor|memref|vector)<((?:[\d?*]+x)*)(complex<\w+>|[^,>]+).*")
_FRAME = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+)')
_RESOURCE = re.compile(r'^\s*"?([^\s"]+?)"?: "0x([0-9A-Fa-f]*)"', re.MULTILINE)
_ALIGNMENT_DIGITS = 8


def _element(text: str) -> str | None:
    if whole := re.fullmatch(r"(s|u)?i(\d+)", text):
        return "bool" if whole[2] == "1" else f"{'u' * (whole[1] == 'u')}int{whole[2]}"
    return _FLOATS.get(text) or _NUMBERS.get(text)


@functools.cache
def type_of(text: str) -> tuple[str | None, Shape | None, bool]:
    """The dtype, the shape, and whether it is anything but a tensor."""
    if found := _TORCH_TENSOR.fullmatch(text):
        sizes = None if found[1] is None else re.findall(r"[^,\s]+", found[1])
    elif found := _SHAPED.fullmatch(text):
        sizes = None if "*" in found[1] else found[1].split("x")[:-1]
    else:
        return _element(text), (), True
    shape = None if sizes is None else tuple(int(size) if size.isdigit() else None for size in sizes)
    return _element(found[2] or ""), shape, False


@functools.lru_cache(maxsize=4096)
def place_of(location: str) -> Place:
    frames = ((_unescaped(file), int(line)) for file, line in _FRAME.findall(location))
    file, line = users_frame(frames)
    return Place(None, file, line) if file else NOWHERE


def _unescaped(text: str) -> str:
    def byte(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if len(match[1]) == 2 else match[1]

    return re.sub(rb"\\([0-9A-Fa-f]{2}|.)", byte, text.encode()).decode(errors="replace")


def resources_of(module: Any, limit: int | None) -> dict[str, str]:
    """The hexadecimal data of each resource of up to `limit` characters. No API reads them."""
    text = module.operation.get_asm(large_resource_limit=limit)
    return {name: data[_ALIGNMENT_DIGITS:] for name, data in _RESOURCE.findall(text.rpartition("{-#")[2])}


def array_of(attribute: str, resources: Mapping[str, str]) -> np.ndarray | None:
    """The values of a number or of a dense attribute. A splat gives its one value."""
    body, _, kind = attribute.rpartition(" : ") if " : " in attribute else (attribute, "", "i1")
    name, shape, _ = type_of(kind)
    if name is None or name.startswith("complex") or not hasattr(ml_dtypes, name) | hasattr(np, name):
        return None
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if body.startswith("dense_resource<"):
        data = resources.get(body.removeprefix("dense_resource<")[:-1].strip('"'))
    elif body.startswith('dense<"0x'):
        data = body.removeprefix('dense<"0x')[:-2]
    elif body.startswith("sparse<"):
        return None
    else:
        words = re.findall(r"[-+.\w]+", body.removeprefix("dense"))
        return _shaped(np.array([_number(word, dtype) for word in words]), shape)
    return None if data is None else _shaped(np.frombuffer(bytes.fromhex(data), dtype), shape, name == "bool")


def _number(word: str, dtype: np.dtype[Any]) -> float:
    if word.startswith("0x"):
        return float(np.frombuffer(int(word, 16).to_bytes(dtype.itemsize, "little"), dtype)[0])
    return float({"true": "1", "false": "0"}.get(word, word))


def _shaped(values: np.ndarray, shape: Shape | None, maybe_packed: bool = False) -> np.ndarray:
    sizes = [number or 0 for number in shape or ()]
    count = int(np.prod(sizes))
    if maybe_packed and values.size < count:
        values = np.unpackbits(values.view(np.uint8), bitorder="little")[:count]
    return values.reshape(sizes) if values.size == count else values
