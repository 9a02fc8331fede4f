"""`F.engine` or `F.plan`: a serialized TensorRT engine."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from numerics._support.ledger import note_read
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.base import BackendError, is_importable
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.host import missing_gpu
from numerics.runners.backends.tensorrt import TensorRT, TensorRTRtx
from numerics.runners.backends.tensorrt.availability import startup_problem
from numerics.runners.backends.tensorrt.engine import PlanError
from numerics.runners.backends.tensorrt.settings import ALLOW_HOST_CODE, SETTING, LoadSettings
from numerics.runners.candidates.base import Candidate
from numerics.runners.candidates.feed import Feed, Port

_SUFFIXES = (".engine", ".plan", ".trt")
_FOR_RTX = "runtime=tensorrt-rtx"
_INSTEAD = "Or run it elsewhere with Polygraphy or trtexec, and give the saved outputs as the candidate"
_REMEDIES = (
    f"After the file's name, add :plugin=LIBRARY for a plugin, :{_FOR_RTX} if that built it, or "
    f":{ALLOW_HOST_CODE} to run code that it carries, as a version-compatible engine does, if you trust it"
)


class EngineFile(Candidate):
    """A candidate that is a TensorRT engine."""

    facts = Facts(exposes=False, device=TensorRT.facts.device)

    def __init__(self, spec: str) -> None:
        """`spec` is the file, and any settings after it."""
        file, *settings = [spec] if os.path.isfile(spec) else SETTING.split(spec)
        self.name, self._path = spec, Path(file).absolute()
        others = ":".join(setting for setting in settings if setting != _FOR_RTX)
        self._runtime = (TensorRTRtx if _FOR_RTX in settings else TensorRT)(LoadSettings.parse(others, file))
        note_read(self._path, *self._runtime.settings.plugins)

    @classmethod
    def at(cls, spec: str) -> "EngineFile | None":
        """None unless `spec` starts with the name of an engine's file."""
        file = SETTING.split(spec)[0]
        return cls(spec) if file.lower().endswith(_SUFFIXES) and os.path.isfile(file) else None

    def versions(self) -> dict[str, str]:
        return {name: value for name, value in self._runtime.versions().items() if name == self._runtime.name}

    def unavailable(self) -> str | None:
        runtime = self._runtime
        install = f'{runtime.name} not installed; pip install "torch-numerics[{runtime.extra}]"'
        lacking = [None if is_importable(runtime.module) else install, missing_gpu()]
        problem: str | None = ", and ".join(filter(None, lacking))
        problem = problem or (None if isinstance(runtime, TensorRTRtx) else startup_problem())
        return problem and f"{problem}. {_INSTEAD}"

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        self._runtime.load()
        try:
            engine = self._runtime.engine(plan_in(self._path.read_bytes()))
        except PlanError as error:
            raise BackendError(f"{str(error).rstrip('.')}. {_REMEDIES}") from None
        feed = Feed(request, {name: Port(*port) for name, port in engine.ports().items()}, self.name)

        def run(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
            return dict(zip(engine.outputs, engine.run(feed(args, kwargs)), strict=True))

        return run


def plan_in(content: bytes) -> bytes:
    """The plan, without the length and the JSON object that Ultralytics writes before it."""
    end = 4 + int.from_bytes(content[:4], "little")
    if content[4:5] != b"{" or end > len(content):
        return content
    try:
        json.loads(content[4:end])
    except ValueError:
        return content
    return content[end:]
