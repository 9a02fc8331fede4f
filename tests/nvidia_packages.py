"""NVIDIA's real Python packages, made importable on a machine with no GPU and no TensorRT libraries.

They are fetched once into a cache folder, and must be imported in a process of their own.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

TORCH_TENSORRT, ITS_TENSORRT = "2.13.0", "11.0.0.114"

_FACTORIES = """createInferBuilder_INTERNAL createInferRuntime_INTERNAL createInferRefitter_INTERNAL
createNvOnnxParser_INTERNAL createNvOnnxParserRefitter_INTERNAL getPluginRegistry getBuilderPluginRegistry
getNvOnnxParserVersion initLibNvInferPlugins"""
_PACKAGE = """\
import ctypes, pathlib

for _library in pathlib.Path(__file__).parent.glob("lib*.so.*"):
    ctypes.CDLL(str(_library))
from tensorrt_bindings import *
from tensorrt_bindings import __version__
"""


class UnavailableError(Exception):
    """The packages cannot be had here. The message is a reason to skip."""


def tensorrt_folder(version):
    """A folder for `sys.path` with the real bindings as `tensorrt`, over libraries that return null."""

    def add_libraries(folder):
        package = folder / "tensorrt"
        package.mkdir()
        (package / "__init__.py").write_text(_PACKAGE)
        source = folder / "empty.c"
        source.write_text("".join(f"void *{name}(void) {{ return 0; }}\n" for name in _FACTORIES.split()))
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            file = f"lib{name}.so.{version.partition('.')[0]}"
            _run("cc", "-shared", "-fPIC", f"-Wl,-soname,{file}", "-o", package / file, source)

    return _installed([f"tensorrt-cu13-bindings=={version}"], add_libraries)


def torch_tensorrt_folders():
    """The folders for `sys.path` that hold Torch-TensorRT's Python code and the bindings under it."""

    def drop_native_code(folder):
        shutil.rmtree(folder / "torch_tensorrt" / "lib")
        for extension in (folder / "torch_tensorrt").glob("_C.*"):
            extension.unlink()

    requirements = [f"torch-tensorrt=={TORCH_TENSORRT}", "psutil", "dllist"]
    return [_installed(requirements, drop_native_code), tensorrt_folder(ITS_TENSORRT)]


def import_torch_tensorrt():
    """The real package, which takes the CPU for its GPU. It can lower and partition, and cannot build."""
    import torch

    if "torch_tensorrt" not in sys.modules:
        sys.path[:0] = map(str, torch_tensorrt_folders())
        torch.cuda.get_device_capability = lambda device=None: (8, 0)
        torch.cuda.current_device = lambda: 0
        vars(torch._C).setdefault("_CudaDeviceProperties", object)
        torch.cuda.mem_get_info = lambda device=None: (1 << 40, 1 << 40)
    import torch_tensorrt

    torch_tensorrt.Device.to = lambda self, kind: torch.device("cpu")
    torch_tensorrt.Device._from = classmethod(lambda cls, device: cls(gpu_id=0))
    return torch_tensorrt


def _installed(requirements, finish):
    if sys.platform != "linux":
        raise UnavailableError("the stand-in TensorRT libraries are built on Linux only")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch-numerics-tests"
    folder = cache / f"{requirements[0].replace('==', '-')}-{sysconfig.get_config_var('SOABI')}"
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch) / "draft"
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--retries=1", "--target", draft]
            _run(sys.executable, "-m", "pip", "install", *options, *requirements)
            finish(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise another process was first.
                    raise
    return folder


def _run(*command):
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
    except (OSError, subprocess.SubprocessError) as error:
        errors = [line for line in str(getattr(error, "stderr", "")).splitlines() if "error" in line.lower()]
        raise UnavailableError(f"NVIDIA's packages cannot be set up: {(errors or [error])[-1]}") from error
