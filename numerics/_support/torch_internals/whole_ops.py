"""Letting a dispatch mode see composite ops whole."""

import contextlib
from typing import Any

import torch


def without_autograd() -> contextlib.AbstractContextManager[Any]:
    """As inference mode does, but the tensors that are made stay fit for later calls outside it."""
    return torch._C._AutoDispatchBelowAutograd()
