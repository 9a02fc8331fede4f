"""The text of trtexec's `--exportOutput`, which is JSON but for what its lists of values may hold."""

import json
import re
from typing import Any

import torch
from torch import Tensor

from numerics.model.inputs.tensor_files import natural_key

_DIGITS = 6
"""How many significant digits trtexec prints."""
_VALUES = re.compile(r'("values"\s*:\s*)\[([^\]]*)\]')
_FINAL_SHAPE = re.compile(r"\s*Final shape is([^\n]*)\n")
_INTEGER = re.compile(r"-?\d+")


def as_json(text: str) -> str:
    """The text with each list of values as one string, since a bare `nan` or a line of prose is not JSON."""
    return _VALUES.sub(lambda match: match[1] + json.dumps(match[2]), text)


def is_export(content: Any) -> bool:
    keys = {"name", "dimensions", "values"}
    return isinstance(content, list) and all(isinstance(e, dict) and keys <= e.keys() for e in content)


def exported_outputs(content: list[dict[str, str]]) -> tuple[dict[str, Tensor], int]:
    """The outputs and their significant digits. They come by name, since the file's order means nothing."""
    outputs, digits = {}, _DIGITS
    for entry in sorted(content, key=lambda entry: natural_key(entry["name"])):
        sizes, values = entry["dimensions"], entry["values"]
        if final := _FINAL_SHAPE.match(values):
            sizes, values = final[1], values[final.end() :]
        words = values.replace(",", " ").split()
        outputs[entry["name"]] = _parsed(words).reshape([int(value) for value in _INTEGER.findall(sizes)])
        digits = max(
            [
                digits,
                *(len(word.partition("e")[0].replace(".", "").lstrip("-0")) for word in words if "." in word),
            ]
        )
    return outputs, digits


def _parsed(words: list[str]) -> Tensor:
    """The file has no dtypes, so the values are float64 unless they are integers too large for that."""
    values = torch.tensor([float(word.partition("(")[0]) for word in words], dtype=torch.float64)
    if (values.abs() >= 2**53).any() and all(map(_INTEGER.fullmatch, words)):
        return torch.tensor(list(map(int, words)))
    return values
