"""Running a program on a backend, whatever becomes of the backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from numerics._errors import NumericsError
from numerics._formats import HALVES
from numerics.backends.base import Backend, Options
from numerics.backends.pieces import run_in_pieces
from numerics.backends.pool import perform_isolated, warm
from numerics.backends.replay import Replay
from numerics.backends.stages import Job, Ran, Served, Stopped, perform
from numerics.policy.lookup import Policy
from numerics.policy.rules import Site
from numerics.program.graph import Program, info, op_of, site_of

Progress = Callable[[str], None]


def quietly(_: str) -> None:
    """Show no progress."""


def has_eager_ops(program: Program) -> bool:
    return any(info(node).eager for node in program.nodes[:-1])


@dataclass(frozen=True)
class Executor:
    """A backend, with the policy and the limits that it runs under."""

    backend: Backend
    policy: Policy
    seed: int
    timeout: float
    progress: Progress = quietly
    cache: Path | None = None
    """Where compiled forms are kept for later processes, from `caching.checked_cache`."""

    def warm(self) -> None:
        if self.backend.isolated and self.backend.unavailable() is None:
            warm(self.backend.name)

    def run(self, program: Program, feeds: Sequence[tuple[Tensor, ...]] | None = None) -> Ran | Stopped:
        """Compile once, and run on the program's inputs or on each of `feeds`."""
        if isinstance(self.backend, Replay):
            return self.backend.recall(program, feeds or [program.inputs], self.options(program))
        if reason := self.backend.unavailable():
            return Stopped("load", reason)
        if has_eager_ops(program):
            return run_in_pieces(program, lambda piece: self._perform(piece, [piece.inputs]))
        return self._perform(program, feeds or [program.inputs])

    def serve(self, program: Program, feeds: Sequence[tuple[Tensor, ...]]) -> list[Served]:
        """Compile once, then run and time each feed by itself."""
        if isinstance(self.backend, Replay) or self.backend.unavailable():
            return [Served(self.run(replace(program, inputs=feed)), 0) for feed in feeds]
        if has_eager_ops(program):
            return [self._serve_in_pieces(replace(program, inputs=feed)) for feed in feeds]
        served: list[Served] = []
        end = self._perform(program, feeds, served.append)
        if isinstance(end, Stopped):
            tried = self.backend.compiles and end.stage == "run" and not served
            later = (
                replace(end, reason=f"after an earlier shape, {end.reason}") if end.stage == "run" else end
            )
            served += [Served(end, int(tried)), *[Served(later, 0)] * len(feeds)]
        return served[: len(feeds)]

    def _serve_in_pieces(self, program: Program) -> Served:
        """The times are those of the compiled pieces together."""
        pieces: list[Served] = []

        def run(piece: Program) -> Ran | Stopped:
            pieces.extend(self.serve(piece, [piece.inputs]))
            return pieces[-1].outcome

        outcome = run_in_pieces(program, run)
        if isinstance(outcome, Ran):
            times = [each.outcome.seconds for each in pieces if isinstance(each.outcome, Ran)]
            outcome = replace(outcome, seconds={key: sum(t[key] for t in times) for key in outcome.seconds})
        return Served(outcome, max((each.compiles for each in pieces), default=0))

    def _perform(
        self,
        program: Program,
        feeds: Sequence[tuple[Tensor, ...]],
        deliver: Callable[[Served], None] | None = None,
    ) -> Ran | Stopped:
        def report(event: str | Served) -> None:
            if isinstance(event, str):
                self.progress(f"{self.backend.name}: {event}")
            elif deliver:
                deliver(event)

        job = Job(self.backend, program, self.options(program), tuple(feeds), self.cache, bool(deliver))
        outcome = (
            perform_isolated(job, self.timeout, report) if self.backend.isolated else perform(job, report)
        )
        if isinstance(outcome, Stopped) and outcome.misnamed:
            raise NumericsError(outcome.reason)
        return outcome

    def options(self, program: Program) -> Options:
        """A runtime's flags hold for a whole graph, so each is on only where every such op may have it."""
        name, policy = self.backend.name, self.policy

        def allowed(kinds: str, example: str, dtype: str, key: str, value: object) -> bool:
            nodes = (node for node in program.ops() if policy.class_of(op_of(node)) in kinds.split())
            used = [site_of(node, name) for node in nodes]
            sites = [site for site in used if site.dtype == dtype] or [Site(example, dtype, name)]
            return all(policy.setting("require", key, site).value == value for site in sites)

        return Options(
            tf32_matmul=allowed("matmul", "aten.mm.default", "float32", "tf32", True),
            tf32_convolution=allowed("convolution", "aten.convolution.default", "float32", "tf32", True),
            half_accumulation=tuple(
                d for d in HALVES if allowed("matmul", "aten.mm.default", d, "accumulate", d)
            ),
            seed=self.seed,
            tf32=allowed("matmul convolution attention", "aten.mm.default", "float32", "tf32", True),
        )
