"""One worker's share of its machine."""

import contextlib
import os
from collections.abc import Iterator

import pytest
import torch

from numerics.pytest_plugin.gateways import place_of

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def _gpus() -> list[str]:
    available = torch.cuda.is_available()  # This process reads the list now, and keeps every GPU.
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [part.strip() for part in listed.split(",") if part.strip()]
    return [str(index) for index in range(torch.cuda.device_count() if available else 0)]


@contextlib.contextmanager
def own_share(config: pytest.Config) -> Iterator[None]:
    """One thread, so that sums have one order whatever the number of workers. The user's settings win.

    Backends run in processes of their own, which get these variables.
    """
    place, before = place_of(config), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(os.environ.get, _THREADS[:2])):
            torch.set_num_threads(1)
        limits = dict.fromkeys(_THREADS, torch.get_num_threads())
        if place is not None:
            limits["TORCHINDUCTOR_COMPILE_THREADS"] = torch.get_num_threads()
            if len(gpus := _gpus()) > 1:
                patch.setenv("CUDA_VISIBLE_DEVICES", gpus[place % len(gpus)])
        for name, count in limits.items():
            patch.setenv(name, os.environ.get(name) or str(count))
        try:
            yield
        finally:
            torch.set_num_threads(before)
