"""Targets that are saved graphs. Reading one does not import torch into this process."""

import contextlib
import gc
import importlib.util
import pkgutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numerics._support.errors import NumericsError, TargetError
from numerics._support.worker_process import RemoteError
from numerics._support.workers import WorkerLostError, borrowed
from numerics.linting.readers.builder import retype
from numerics.linting.view import Graph

_READERS = "numerics.linting.readers"
_ONNX = f"{_READERS}.onnx_model:read_onnx", "onnx_ir"
_MLIR = f"{_READERS}.mlir_module:read_mlir", "torch_mlir"
_FORMATS = {".onnx": _ONNX, ".mlir": _MLIR, ".mlirbc": _MLIR}
_SCRIPTS = (".pt", ".pth", ".ts", ".jit", ".torchscript")


def is_saved_graph(target: str) -> bool:
    path = Path(target)
    if target.startswith(("hf:", "run:")) or path.suffix.lower() == ".pt2":
        return False
    is_named = path.suffix.lower() in (*_FORMATS, *_SCRIPTS) and ".py:" not in target
    return is_named or _is_script(path)


def _is_script(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


def check_present(target: str) -> None:
    if not Path(target).is_file():
        raise TargetError(f"there is no file {target}. Check the path.")


def read_saved(path: Path, dtype: str | None, inputs: Path | None, timeout: float) -> Graph:
    if path.suffix.lower() not in _FORMATS:
        if not _is_script(path):
            raise TargetError(
                f"{path} is not a whole TorchScript module. Save one with torch.jit.save, "
                "or load the weights in a factory and give file.py:factory."
            )
        return read_isolated(f"{_READERS}.torchscript:read_script_file", path, timeout, dtype, inputs)
    reader, package = _FORMATS[path.suffix.lower()]
    if inputs is not None:
        raise NumericsError(f"{path} is linted without inputs. Leave --inputs out.")
    if importlib.util.find_spec(package) is None:
        extra = "onnx" if package == "onnx" else "cpu-backends"
        raise NumericsError(f'reading {path} needs {package}; pip install "torch-numerics[{extra}]".')
    graph = read_isolated(reader, path, timeout)
    if dtype:
        retype(graph, dtype)
    return graph


def read_isolated(reader: str, path: Path, timeout: float, *arguments: Any) -> Graph:
    """Call `reader`, given as `module:function`, in a worker: a native parser may crash on a broken file."""
    try:
        with borrowed("reader") as worker, without_collector():
            return worker.call(_read, reader, path, *arguments, timeout=timeout)
    except (RemoteError, WorkerLostError) as error:
        raise TargetError(
            f"{path} cannot be read: {error}. Check that the file is whole and valid."
        ) from None


def _read(reader: str, *arguments: Any) -> Graph:
    with without_collector():
        return pkgutil.resolve_name(reader)(*arguments)


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Turn the garbage collector off. A graph is many objects and no cycles, so it would only cost time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
