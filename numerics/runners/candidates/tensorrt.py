"""`F.engine` or `F.plan`: a serialized TensorRT engine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.host import missing_gpu
from numerics.runners.backends.tensorrt import TensorRT, load_engine
from numerics.runners.backends.tensorrt.availability import startup_problem
from numerics.runners.candidates.base import Candidate
from numerics.runners.candidates.feed import Feed, Port

_INSTEAD = "Or run it elsewhere with Polygraphy or trtexec, and give the saved outputs as the candidate"


class EngineFile(Candidate):
    """A candidate that is a TensorRT engine."""

    facts = Facts(exposes=False, device=TensorRT.facts.device)
    packages: ClassVar = {"tensorrt": "tensorrt"}
    extra = "tensorrt"

    def __init__(self, spec: str) -> None:
        self.name, self._path = spec, Path(spec).absolute()

    def unavailable(self) -> str | None:
        problem = ", and ".join(filter(None, [super().unavailable(), missing_gpu()])) or startup_problem()
        return problem and f"{problem}. {_INSTEAD}"

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        TensorRT().load()
        engine = load_engine(self._path.read_bytes())
        feed = Feed(request, {name: Port(*port) for name, port in engine.ports().items()}, self.name)

        def run(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
            return dict(zip(engine.outputs, engine.run(feed(args, kwargs)), strict=True))

        return run
