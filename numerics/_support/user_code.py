"""Loading `file.py:name` and `package.module:name`."""

import functools
import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from numerics._support.errors import TargetError, summarize, unknown
from numerics._support.ledger import note_read


def is_attribute_spec(spec: str) -> bool:
    """Whether `spec` has the form `file.py:name` or `package.module:name`."""
    location, _, name = spec.rpartition(":")
    is_module = all(part.isidentifier() for part in location.split("."))
    return location.lower().endswith(".py") or (is_module and name.replace(".", "_").isidentifier())


def load_attribute(spec: str) -> Any:
    """The object that `spec` names. This runs the user's code."""
    location, _, name = spec.rpartition(":")
    if not location or not name:
        raise TargetError(f'"{spec}" names no function. Write it as file.py:name or package.module:name.')
    module = load_module(location)
    note_read(getattr(module, "__file__", None) or "")
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        own = [key for key in functions if getattr(vars(module)[key], "__module__", None) == module.__name__]
        raise TargetError(f"{location}: {unknown('function', name, own or functions)}") from None


def load_module(location: str) -> ModuleType:
    is_file = location.lower().endswith(".py")
    if is_file and not Path(location).is_file():
        raise TargetError(f"there is no file {location}. Check the path.")
    try:
        if is_file:
            path = Path(location).resolve()
            return _load_file(path, path.stat().st_mtime_ns)
        _search(os.getcwd())
        return importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise TargetError(f"importing {location} failed: {summarize(error)}. Make it importable.") from error


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


@functools.cache
def _load_file(path: Path, _modified: int) -> ModuleType:
    name = path.stem
    if (path.parent / "__init__.py").is_file():
        root = next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        _search(str(root))
    _search(str(path.parent))
    loaded = sys.modules.get(name)
    if getattr(loaded, "__file__", None) == str(path) and not hasattr(loaded, "__numerics_loaded__"):
        return sys.modules[name]
    if "." not in name and _names_another(name, path):
        name = f"{name}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__dict__["__numerics_loaded__"] = True
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _names_another(name: str, path: Path) -> bool:
    """Whether `import name` means some other module, which the user's file must not replace."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) != str(path)
    found = importlib.util.find_spec(name) if name.isidentifier() else None
    return found is None or found.origin != str(path)
