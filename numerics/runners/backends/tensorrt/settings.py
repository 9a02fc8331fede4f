"""The code that a user lets TensorRT load, as in `tensorrt:plugin=libops.so`."""

import ctypes
import hashlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from numerics._support.errors import NumericsError
from numerics.runners.backends.tensorrt.log import Log

SETTING = re.compile(r":(?=\w+=)")
"""The colon before a setting. A path may hold others."""
ALLOW_HOST_CODE = "host_code=allow"


@dataclass(frozen=True)
class LoadSettings:
    """Plugin libraries to load, and whether an engine may bring code of its own."""

    plugins: tuple[Path, ...] = ()
    host_code: bool = False

    @classmethod
    def parse(cls, spec: str, owner: str) -> "LoadSettings":
        found = cls()
        for part in filter(None, SETTING.split(spec)):
            key, _, value = part.partition("=")
            if part == ALLOW_HOST_CODE:
                found = replace(found, host_code=True)
            elif key != "plugin":
                raise NumericsError(
                    f'{owner}: "{part}" is no setting. Write plugin=LIBRARY or {ALLOW_HOST_CODE}, '
                    "with colons between them."
                )
            elif not os.path.isfile(value):
                raise NumericsError(f'{owner}: there is no plugin library "{value}". Check the path.')
            else:
                found = replace(found, plugins=(*found.plugins, Path(value).absolute()))
        return found

    def __str__(self) -> str:
        """As it is written after the backend's name."""
        parts = [*(f"plugin={path}" for path in self.plugins), *[ALLOW_HOST_CODE] * self.host_code]
        return "".join(f":{part}" for part in parts)

    def plugin_digests(self) -> dict[str, str]:
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in self.plugins}


def load_plugin(log: Log, path: Path) -> None:
    """A library registers its plugins as it loads, or else exports a function that lists them."""
    try:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise NumericsError(
            f"the plugin library cannot be loaded: {error}. Build it for this machine and this {log.product}."
        ) from None
    if hasattr(library, "getCreators") and path not in log.plugins:
        log.need(log.trt.get_plugin_registry().load_library(str(path)), f"load the plugins of {path}")
        log.plugins.add(path)
