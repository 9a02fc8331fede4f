"""Set-up that torch's compilers repeat for every graph. Nothing here changes the code that they generate."""

import contextlib
import functools
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

_LINKERS = ("mold", "lld", "gold")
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


@functools.cache
def _quick_flags(compiler: str) -> str:
    """No warnings, which Inductor discards; rarer garbage collection in GCC; and the fastest linker."""
    flags = " -w --param ggc-min-heapsize=524288"
    for linker in (each for each in _LINKERS if shutil.which(f"ld.{each}")):
        with contextlib.suppress(OSError):
            trial = subprocess.run([compiler, f"-fuse-ld={linker}", "-Wl,--version"], capture_output=True)
            if trial.returncode == 0:
                return f"{flags} -fuse-ld={linker}"
    return flags


@contextlib.contextmanager
def quick_linking() -> Iterator[None]:
    """Have Inductor spend less time on building and linking its C++ kernels."""
    from torch._inductor import cpp_builder

    run: Any = getattr(cpp_builder, "run_compile_cmd", None)
    if run is None or sys.platform != "linux":
        yield
        return

    def quick(command: str, *args: Any, **kwargs: Any) -> Any:
        if " -ltorch " in command and " -shared" in command:
            # libtorch is tiny, and brings in libtorch_cpu at load time. Reading that is most of the link.
            command = command.replace(" -ltorch ", " -Wl,--no-as-needed -ltorch ").replace(
                " -ltorch_cpu ", " "
            )
            command += _quick_flags(command.split()[0])
        return run(command, *args, **kwargs)

    with mock.patch.object(cpp_builder, "run_compile_cmd", quick):
        yield
