"""Running a program on a backend, whatever becomes of the backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from numerics._errors import NumericsError
from numerics._formats import HALVES
from numerics.backends.base import Backend, Options
from numerics.backends.pieces import run_in_pieces
from numerics.backends.pool import perform_isolated, warm
from numerics.backends.stages import Job, Ran, Stopped, perform
from numerics.policy.lookup import Policy
from numerics.policy.rules import Site
from numerics.program.graph import Program, info, op_of, site_of

Progress = Callable[[str], None]


def quietly(_: str) -> None:
    """Show no progress."""


@dataclass(frozen=True)
class Executor:
    """A backend, with the policy and the limits that it runs under."""

    backend: Backend
    policy: Policy
    seed: int
    timeout: float
    progress: Progress = quietly

    def warm(self) -> None:
        if self.backend.isolated and self.backend.unavailable() is None:
            warm(self.backend.name)

    def run(self, program: Program, feeds: Sequence[tuple[Tensor, ...]] | None = None) -> Ran | Stopped:
        """Compile once, and run on the program's inputs or on each of `feeds`."""
        if reason := self.backend.unavailable():
            return Stopped("load", reason)

        def announce(stage: str) -> None:
            self.progress(f"{self.backend.name}: {stage}")

        if any(info(node).eager for node in program.nodes[:-1]):
            return run_in_pieces(program, lambda piece: self._run(piece, [piece.inputs], announce))
        return self._run(program, feeds or [program.inputs], announce)

    def _run(
        self, program: Program, feeds: Sequence[tuple[Tensor, ...]], announce: Progress
    ) -> Ran | Stopped:
        job = Job(self.backend, program, self.options(program), tuple(feeds))
        outcome = (
            perform_isolated(job, self.timeout, announce) if self.backend.isolated else perform(job, announce)
        )
        if isinstance(outcome, Stopped) and outcome.misnamed:
            raise NumericsError(outcome.reason)
        return outcome

    def options(self, program: Program) -> Options:
        """A runtime's flags hold for a whole graph, so each is on only where every such op may have it."""
        name, policy = self.backend.name, self.policy

        def allowed(kind: str, example: str, dtype: str, key: str, value: object) -> bool:
            used = [site_of(node, name) for node in program.ops() if policy.class_of(op_of(node)) == kind]
            sites = [site for site in used if site.dtype == dtype] or [Site(example, dtype, name)]
            return all(policy.setting("require", key, site).value == value for site in sites)

        return Options(
            tf32_matmul=allowed("matmul", "aten.mm.default", "float32", "tf32", True),
            tf32_convolution=allowed("convolution", "aten.convolution.default", "float32", "tf32", True),
            half_accumulation=tuple(
                d for d in HALVES if allowed("matmul", "aten.mm.default", d, "accumulate", d)
            ),
            seed=self.seed,
        )
