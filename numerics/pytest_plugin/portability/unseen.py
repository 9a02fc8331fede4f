"""Noticing arithmetic that a dispatch mode cannot see, so that its test is not called portable."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from numerics._support.torch_internals.inductor_kernels import noticing_inductor


@contextlib.contextmanager
def noticing_unseen(found: set[str]) -> Iterator[None]:
    """Add to `found` each place where ops ran out of sight."""
    before, is_over = threading.getprofile(), False

    def profile(frame: Any, event: str, called: Any) -> None:
        is_op = event == "c_call" and (
            isinstance(getattr(called, "__self__", None), Tensor)
            or getattr(called, "__module__", None) in ("torch", "torch._C._nn")
        )
        if is_op and not is_over:
            found.add("another thread")
        if is_op or is_over:
            sys.setprofile(before)

    threading.setprofile(profile)
    try:
        with noticing_inductor(lambda: found.add("code compiled by Inductor")):
            yield
    finally:
        is_over = True
        threading.setprofile(before)
