"""What a caller asks for, and the state in which it is carried out."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from numerics._support.errors import NumericsError, unknown
from numerics._support.formats.precision import Precision
from numerics._support.logs import Progress, quietly
from numerics._support.memory import explaining_memory
from numerics._support.settings import load_settings
from numerics._support.time_limits import stage, time_limit
from numerics.comparison.exploring.found import checked_folder
from numerics.comparison.exploring.ranges import parse_ranges
from numerics.comparison.targets import is_onnx, read_onnx
from numerics.model.capture.autocast import active_autocast
from numerics.model.capture.training import with_gradients
from numerics.model.inputs.domains import Span
from numerics.model.program.state import contained
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target
from numerics.policy.load import PolicyLike, load_policy
from numerics.policy.lookup import Policy
from numerics.reference.judge.metrics import Metric, parse_metrics
from numerics.reference.judge.records import Result
from numerics.reference.memo import Memos
from numerics.reference.wide_on_gpu import wide_on_gpu
from numerics.runners.backends.base import CallableBackend
from numerics.runners.backends.cpu import Cpu
from numerics.runners.backends.cuda import Cuda
from numerics.runners.backends.registry import BackendLike, find_backends
from numerics.runners.candidates.base import Candidate
from numerics.runners.candidates.builder import Builder, GivenCallable, OwnCompile
from numerics.runners.candidates.registry import find_candidate
from numerics.runners.recording.folder import Sink
from numerics.runners.recording.recorder import case_runner
from numerics.runners.runner import Runner

_FILE_RUNTIME = "onnxruntime"


class Options(TypedDict, total=False):
    """The options that the API, the command and the fixture share. None stands for the default."""

    dtype: object
    """Casts a copy of the model and of its floating inputs, or declares a candidate's format."""
    autocast: object
    """Calls the model under `torch.autocast` at this dtype, as does an autocast that is active."""
    device: object
    """With "cuda", `torch.compile`, your own backend and a builder run on the GPU."""
    gradients: bool
    """Also judges the gradient of each parameter and floating input, for seeded cotangents."""
    policy: PolicyLike
    per_op: bool
    """Also judges every op on the backend's own inputs to it."""
    candidate: Any
    """Something built that is held against the model: a callable, a file, or a list of them."""
    build: Callable[..., Any] | str | None
    """`build(model, args)` makes a candidate from a copy of the model."""
    samples: Any
    """Calls in order, in place of the model's own inputs."""
    metrics: Iterable[str] | str | None
    waive: Iterable[str] | str | None
    """Unchecked claims to accept, such as `output:pooler_output`."""
    explore: int | None
    """After the samples, makes up to so many further calls that try to break what is judged."""
    ranges: Mapping[str, tuple[float, float]] | Iterable[str] | None
    """What an input may hold, by its name, or how large it may be, by one such as `x.shape[1]`."""
    found: str | os.PathLike[str] | None
    """A folder for each smallest failing call, which `samples` replays."""
    modules: Iterable[str] | str | None
    """Of a program or a pipeline, the components to judge."""
    tokens: int | None
    """How many decoding steps to judge, 16 by default. 0 judges one forward pass."""
    seed: int | None
    timeout: float | None
    """In seconds, for each stage."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """A caller's options, checked, with the project's defaults filled in."""

    runners: tuple[Runner, ...]
    precision: Precision
    policy: Policy
    seed: int
    progress: Progress
    tell: Callable[[Result, bool], None] = lambda result, is_finished: None
    """Hears of each runner's result once it is known, or once the work is interrupted."""
    samples: Any = None
    metrics: tuple[Metric, ...] = ()
    waive: tuple[str, ...] = ()
    explore: int = 0
    ranges: Mapping[str, Span] = field(default_factory=dict)
    found: Path | None = None
    modules: tuple[str, ...] = ()
    tokens: int | None = None
    """The decoding steps to judge, if that was said."""
    per_op: bool = False
    gradients: bool = False
    device: str | None = None
    """Where the backends and candidates that can move are to run, if that was said."""
    is_default: bool = False
    """Whether nobody named a backend, so that `cpu` stands in."""
    keeps_inputs: bool = False
    """Whether the inputs are crafted, so that no call with other ones is made up."""
    memos: Memos | None = None
    """The float64 work that earlier requests did."""

    @classmethod
    def of(
        cls,
        backends: BackendLike | Iterable[BackendLike] | None,
        progress: Progress = quietly,
        **options: Unpack[Options],
    ) -> "Request":
        for name in options.keys() - Options.__annotations__.keys():
            raise NumericsError(unknown("option", name, Options.__annotations__))
        dtype, autocast = options.get("dtype"), options.get("autocast")
        if dtype is not None and autocast is not None:
            raise NumericsError(
                "dtype casts the whole model, and autocast only some ops. Give one of the two."
            )
        settings = load_settings().given(options.get("seed"), options.get("timeout"))
        dtype = settings.dtype if dtype is None and autocast is None else dtype
        precision = Precision.of(dtype, active_autocast() if autocast is None else autocast)
        policy, device = load_policy(options.get("policy")), _kind_of(options.get("device"))
        candidate = options.get("candidate")
        given: list[Any] = list(candidate) if isinstance(candidate, list | tuple) else [candidate]
        files = [read_onnx(path) for path in given if is_onnx(path)]
        built = [value for value in given if value is not None and not is_onnx(value)]
        candidates = _candidates(built, options.get("build"))
        backends = (backends or _FILE_RUNTIME) if files else backends
        named = (() if candidates else settings.backends) if backends is None else backends
        is_default = backends is None and not (named or candidates)
        has_none = is_default or (bool(candidates) and named in ((), []))
        chosen = [*([] if has_none else find_backends(named)), *candidates]
        if device == "cuda":
            chosen = list({moved.label: moved for moved in (one.for_cuda() for one in chosen)}.values())
        chosen = chosen or [Cuda() if device == "cuda" else Cpu()]
        if precision.quantised and not (files or all(backend in candidates for backend in chosen)):
            raise NumericsError(
                f"{precision.quantised} is no dtype to cast a model to, as float16 and bfloat16 are. "
                "Quantise it with your own tool, and give the result as a candidate, with no backend "
                "unless it is an ONNX file."
            )
        ranges, found = parse_ranges(options.get("ranges")), options.get("found")
        if (ranges or found) and options.get("explore") is None:
            name = "a range" if ranges else "--found"
            raise NumericsError(
                f"{name} is for the calls that are explored. Add --explore 200, or explore=200."
            )
        waivers = _names(options.get("waive"))
        runners = tuple(
            Runner(
                backend,
                policy.as_built() if file else policy,
                settings.seed,
                settings.timeout,
                progress,
                candidate=file,
                waivers=(
                    *waivers,
                    *(
                        waiver.item
                        for waiver in policy.waivers
                        if waiver.covers(backend.name, file.name if file else None)
                    ),
                ),
            )
            for backend in chosen
            for file in (files if files and backend not in candidates else [None])
        )
        return cls(
            runners=runners,
            precision=precision,
            policy=policy,
            seed=settings.seed,
            progress=progress,
            samples=options.get("samples"),
            metrics=parse_metrics(options.get("metrics")),
            waive=waivers,
            explore=_count("explore", options.get("explore")) or 0,
            ranges=ranges,
            found=checked_folder(Path(found)) if found else None,
            modules=_names(options.get("modules")),
            tokens=_count("tokens", options.get("tokens")),
            per_op=bool(options.get("per_op")),
            gradients=bool(options.get("gradients")),
            device=device,
            is_default=is_default,
        )

    def with_runners(self, **changes: Any) -> "Request":
        """The request with these fields of every runner replaced."""
        return replace(self, runners=tuple(replace(runner, **changes) for runner in self.runners))

    def made(self, target: Target) -> Target:
        """The call as this request makes it."""
        if self.precision.autocast and isinstance(target.model, SavedGraph):
            raise NumericsError(
                f"autocast is torch's, and {target.model.name} is an ONNX file. Give a dtype."
            )
        caveats = tuple(dict.fromkeys((*target.caveats, *target.sample.caveats)))
        target = replace(target.completed(self.seed), autocast=self.precision.autocast, caveats=caveats)
        return with_gradients(target, self.seed) if self.gradients else target

    @property
    def ships(self) -> bool:
        """Whether every backend is called as the model is."""
        return all(
            isinstance(runner.backend, CallableBackend) and not runner.captured for runner in self.runners
        )

    def with_own_compile(self) -> "Request":
        """The request for a model that is compiled already, which is then what is judged."""
        if any(runner.candidate_name for runner in self.runners):
            return self
        own = replace(self.runners[0].plain(), backend=OwnCompile(), cache=None, captured=False)
        return replace(self, runners=(own,) if self.is_default else (*self.runners, own))

    def following(self, target: Target) -> "Request":
        """The request with each candidate on CUDA if what it is made from, or called on, is there."""
        has_inputs = self.device == "cuda" or target.has_cuda_inputs()

        def placed(runner: Runner) -> Runner:
            if not isinstance(backend := runner.backend, Candidate) or self.device == "cpu":
                return runner
            follows = has_inputs or (backend.wraps and target.has_cuda_weights())
            return replace(runner, backend=backend.for_cuda()) if follows else runner

        return replace(self, runners=tuple(map(placed, self.runners)))

    def single(self, command: str) -> Runner:
        if len(self.runners) > 1:
            names = ", ".join(runner.label for runner in self.runners)
            raise NumericsError(f"{command} takes one backend, and has {names}. Name one.")
        return self.runners[0]

    def start(self) -> None:
        """Start the workers, so that they import torch meanwhile."""
        for runner in self.runners:
            runner.warm()

    @contextlib.contextmanager
    def loading(self, target: str) -> Iterator[None]:
        """The stage in which `target` is built or read."""
        self.start()
        self.progress(f"loading {target}")
        with time_limit(self.runners[0].timeout), stage(f"loading {target}"):
            yield

    def for_case(self, case: str, sink: Sink | None) -> "Request":
        """The request with runners that know the case if they replay, and else record into `sink`."""
        return replace(self, runners=tuple(case_runner(runner, case, sink) for runner in self.runners))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Have the workers ready, bound each stage, and leave nothing behind in them or in this process."""
        self.start()
        try:
            with (
                explaining_memory(),
                contained(self.seed),
                wide_on_gpu(self.device == "cuda"),
                time_limit(self.runners[0].timeout),
            ):
                yield
        finally:
            for runner in self.runners:
                runner.release()


def _names(given: Iterable[str] | str | None) -> tuple[str, ...]:
    return tuple(map(str, [given] if isinstance(given, str) else given or ()))


def _count(option: str, value: object) -> int | None:
    if value is None or (type(value) is int and value >= 0):
        return value
    raise NumericsError(f"{option} is {value!r}. Give a whole number, 0 or more.")


def _kind_of(device: object) -> str | None:
    name = None if device is None else str(device).strip().lower().removesuffix(":0")
    if name not in (None, "cpu", "cuda"):
        raise NumericsError(
            f'the device is "{device}". Give cpu or cuda, and choose among GPUs with CUDA_VISIBLE_DEVICES.'
        )
    return name


def _candidates(given: Iterable[Any], build: Callable[..., Any] | str | None) -> list[Candidate]:
    found: list[Candidate] = [Builder(build)] if build is not None else []
    for value in given:
        if isinstance(value, str | os.PathLike):
            found.append(find_candidate(os.fspath(value)))
        elif callable(value):
            found.append(GivenCallable(value))
        else:
            raise NumericsError(f"a candidate is a callable, a path or a name, not a {type(value).__name__}.")
    return found
