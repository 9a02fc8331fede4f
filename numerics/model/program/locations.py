"""Where in the user's model and source each node comes from."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FrameType

import torch
from torch import fx

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_NOT_THE_USERS = (
    str(Path(torch.__file__).parent) + os.sep,
    *(str(Path(__file__).parents[2] / package) + os.sep for package in ("model", "onnx")),
    "<eval_with_key>",
)
_NOT_RUNNING_USER_CODE = (*_NOT_THE_USERS, str(Path(__file__).parents[2]) + os.sep)


def source_line(node: fx.Node) -> tuple[str | None, int | None]:
    """The innermost frame that is outside torch."""
    for file, line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not file.startswith(_NOT_THE_USERS):
            return file, int(line)
    return None, None


def calling_frame() -> FrameType:
    """The innermost running frame that is outside torch and outside this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_RUNNING_USER_CODE):
        frame = frame.f_back
    return frame


def calling_line() -> tuple[str, int]:
    frame = calling_frame()
    return frame.f_code.co_filename, frame.f_lineno


def users_line_inside(top: FrameType) -> tuple[str, int] | None:
    """As `calling_line`, among the frames that `top` has called."""
    frame: FrameType | None = sys._getframe()
    while frame and frame is not top:
        if not frame.f_code.co_filename.startswith(_NOT_RUNNING_USER_CODE):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def calling_object() -> object:
    """The torch module whose own code called the running op, if one did."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_RUNNING_USER_CODE[-1]):
        frame = frame.f_back
    return frame.f_locals.get("self") if frame.f_code.co_filename.startswith(_NOT_THE_USERS[0]) else None


def is_inside_torch_testing() -> bool:
    """Whether the running op belongs to an assertion such as `torch.testing.assert_close`."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_RUNNING_USER_CODE):
        if frame.f_code.co_filename.endswith(os.path.join("testing", "_comparison.py")):
            return True
        frame = frame.f_back
    return False


def module_stack(node: fx.Node, names: Mapping[str, str] | None) -> dict[str, tuple[str, str]]:
    """The node's `nn_module_stack`, with each path as `named_modules()` spells it."""
    stack = node.meta.get("nn_module_stack") or {}
    if names is None:
        return {key: (path, str(kind)) for key, (path, kind) in stack.items()}
    return {key: (names[path], str(kind)) for key, (path, kind) in stack.items() if path in names}
