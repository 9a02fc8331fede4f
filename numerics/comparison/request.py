"""What a caller asks for, and the state in which it is carried out."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from numerics._support.errors import NumericsError
from numerics._support.formats.precision import Precision
from numerics._support.logs import Progress, quietly
from numerics._support.memory import explaining_memory
from numerics._support.settings import load_settings
from numerics.comparison.targets import is_onnx, read_onnx
from numerics.model.capture.autocast import active_autocast
from numerics.model.capture.training import with_gradients
from numerics.model.program.state import contained
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Call
from numerics.policy.load import PolicyLike, load_policy
from numerics.policy.lookup import Policy
from numerics.reference.judge.metrics import Metric, parse_metrics
from numerics.reference.memo import Memos
from numerics.reference.wide_on_gpu import wide_on_gpu
from numerics.runners.backends.base import Shipping
from numerics.runners.backends.cpu import Cpu
from numerics.runners.backends.cuda import Cuda
from numerics.runners.backends.registry import BackendLike, find_backends
from numerics.runners.candidates.base import Candidate
from numerics.runners.candidates.builder import Builder, Built
from numerics.runners.candidates.compiled import OwnCompile
from numerics.runners.candidates.registry import find_candidate
from numerics.runners.recording.folder import Sink
from numerics.runners.recording.recorder import case_executor
from numerics.runners.runner import Executor

_FILE_RUNTIME = "onnxruntime"


@dataclass(frozen=True)
class Request:
    """A caller's choices, checked, with the project's defaults filled in."""

    executors: tuple[Executor, ...]
    precision: Precision
    policy: Policy
    seed: int
    progress: Progress
    memos: Memos | None = None
    """The float64 work that earlier requests did."""
    metrics: tuple[Metric, ...] = ()
    is_default: bool = False
    """Whether nobody named a backend, so that `cpu` stands in."""
    keeps_inputs: bool = False
    """Whether the inputs are crafted, so that no call with other ones is made up."""
    device: str | None = None
    """Where the backends and candidates that can move are to run, if that was said."""
    gradients: bool = False

    @classmethod
    def of(
        cls,
        backends: BackendLike | Iterable[BackendLike] | None,
        dtype: object = None,
        policy: PolicyLike = None,
        seed: int | None = None,
        timeout: float | None = None,
        progress: Progress = quietly,
        *,
        candidate: Any = None,
        build: Callable[..., Any] | str | None = None,
        metrics: Iterable[str] | str | None = None,
        autocast: object = None,
        device: object = None,
        gradients: bool = False,
    ) -> "Request":
        if dtype is not None and autocast is not None:
            raise NumericsError(
                "dtype casts the whole model, and autocast only some ops. Give one of the two."
            )
        settings = load_settings().given(seed, timeout)
        dtype = settings.dtype if dtype is None and autocast is None else dtype
        precision = Precision.of(dtype, active_autocast() if autocast is None else autocast)
        seed, timeout, loaded = settings.seed, settings.timeout, load_policy(policy)
        given = list(candidate) if isinstance(candidate, list | tuple) else [candidate]
        files = [read_onnx(each) for each in given if is_onnx(each)]
        candidates = _candidates([each for each in given if each is not None and not is_onnx(each)], build)
        backends = (backends or _FILE_RUNTIME) if files else backends
        named = (() if candidates else settings.backends) if backends is None else backends
        is_default = backends is None and not (named or candidates)
        has_none = is_default or (bool(candidates) and named in ((), []))
        chosen, kind = [*([] if has_none else find_backends(named)), *candidates], _kind_of(device)
        if kind == "cuda":
            chosen = list({each.label: each for each in (one.for_cuda() for one in chosen)}.values())
        chosen = chosen or [Cuda() if kind == "cuda" else Cpu()]
        if precision.quantised and not (files or all(each in candidates for each in chosen)):
            raise NumericsError(
                f"{precision.quantised} is no dtype to cast a model to, as float16 and bfloat16 are. "
                "Quantise it with your own tool, and give the result as a candidate, with no backend "
                "unless it is an ONNX file."
            )
        executors = tuple(
            Executor(backend, loaded.as_built() if file else loaded, seed, timeout, progress, candidate=file)
            for backend in chosen
            for file in (files if files and not isinstance(backend, Candidate) else [None])
        )
        return cls(
            executors,
            precision,
            loaded,
            seed,
            progress,
            None,
            parse_metrics(metrics),
            is_default,
            device=kind,
            gradients=gradients,
        )

    def made(self, call: Call) -> Call:
        """The call as this request makes it."""
        if self.precision.autocast and isinstance(call.model, SavedGraph):
            raise NumericsError(f"autocast is torch's, and {call.model.name} is an ONNX file. Give a dtype.")
        call = replace(call.completed(self.seed), autocast=self.precision.autocast)
        return with_gradients(call, self.seed) if self.gradients else call

    @property
    def ships(self) -> bool:
        """Whether every backend is called as the model is."""
        return all(isinstance(each.backend, Shipping) and not each.captured for each in self.executors)

    def with_own_compile(self) -> "Request":
        """The request for a model that is compiled already, which is then what is judged."""
        if any(each.candidate or isinstance(each.backend, Candidate) for each in self.executors):
            return self
        own = Executor(OwnCompile(), self.policy, self.seed, self.executors[0].timeout, self.progress)
        return replace(self, executors=(own,) if self.is_default else (*self.executors, own))

    def with_file(self, file: SavedGraph) -> "Request":
        return replace(self, executors=tuple(replace(each, candidate=file) for each in self.executors))

    def following(self, call: Call) -> "Request":
        """The request with each candidate on CUDA if what it is made from, or called on, is there."""
        has_inputs = self.device == "cuda" or call.has_cuda_inputs()

        def placed(executor: Executor) -> Executor:
            if not isinstance(backend := executor.backend, Candidate) or self.device == "cpu":
                return executor
            follows = has_inputs or (backend.wraps and call.has_cuda_weights())
            return replace(executor, backend=backend.for_cuda()) if follows else executor

        return replace(self, executors=tuple(map(placed, self.executors)))

    def single(self, command: str) -> Executor:
        if len(self.executors) > 1:
            names = ", ".join(each.label for each in self.executors)
            raise NumericsError(f"{command} takes one backend, and has {names}. Name one.")
        return self.executors[0]

    def start(self, target: str | None = None) -> None:
        """Start the workers, so that they import torch while `target` loads."""
        for executor in self.executors:
            executor.warm()
        if target:
            self.progress(f"loading {target}")

    def for_case(self, case: str, sink: Sink | None) -> "Request":
        """The request with executors that know the case if they replay, and else record into `sink`."""
        return replace(self, executors=tuple(case_executor(each, case, sink) for each in self.executors))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Have the workers ready, and leave nothing behind in them or in this process."""
        self.start()
        try:
            with explaining_memory(), contained(self.seed), wide_on_gpu(self.device == "cuda"):
                yield
        finally:
            for executor in self.executors:
                executor.release()


def _kind_of(device: object) -> str | None:
    name = None if device is None else str(device).strip().lower().removesuffix(":0")
    if name not in (None, "cpu", "cuda"):
        raise NumericsError(
            f'the device is "{device}". Give cpu or cuda, and choose among GPUs with CUDA_VISIBLE_DEVICES.'
        )
    return name


def _candidates(given: Iterable[Any], build: Callable[..., Any] | str | None) -> list[Candidate]:
    found: list[Candidate] = [Builder(build)] if build is not None else []
    for each in given:
        if isinstance(each, str | os.PathLike):
            found.append(find_candidate(os.fspath(each)))
        elif callable(each):
            found.append(Built(each))
        else:
            raise NumericsError(f"a candidate is a callable, a path or a name, not a {type(each).__name__}.")
    return found
