"""Set-up that torch's ONNX exporter repeats for every graph. It changes nothing that is exported."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

_registries: dict[str, Any] = {}


@contextlib.contextmanager
def one_onnx_registry() -> Iterator[None]:
    """Let exports share the table of converters, which costs more than a small export does."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    build = ONNXRegistry.from_torchlib

    def shared(*args: Any, **kwargs: Any) -> Any:
        key = repr((args, kwargs))
        if key not in _registries:
            _registries[key] = build(*args, **kwargs)
        return _registries[key]

    with mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(shared)):
        yield
