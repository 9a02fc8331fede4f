"""OpKnobs that leave different ops to eager PyTorch, each built only from the first piece that differs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from numerics.model.program.digests import graph_digest, tensors_digest
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.runners.runner import Runner
from numerics.runners.sessions.pieces import PiecewiseSession
from numerics.runners.sessions.session import Session


@dataclass
class PieceResults:
    """What pieces gave, within a budget of bytes. The last used come last."""

    budget: int
    _kept: dict[object, tuple[Run, Program]] = field(default_factory=dict)
    """The piece keeps its weights alive, which the key names by their ids."""

    def of(self, piece: Program, inputs: Sample, run: Callable[[], Run | Stopped]) -> Run | Stopped:
        weights = map(id, piece.weights.values())
        key = piece.output_names, graph_digest(piece), tensors_digest(inputs.tensors), *weights
        ran = self._kept.pop(key)[0] if key in self._kept else run()
        if isinstance(ran, Run):
            self._kept[key] = ran, piece
            while sum(_size(other) for other, _ in self._kept.values()) > self.budget:
                del self._kept[next(iter(self._kept))]
        return ran


def run_resuming(runner: Runner, program: Program, sample: Sample, results: PieceResults) -> Run | Stopped:
    """As `executor.run`. The `results` must all be this executor's."""
    with runner.open(program, sample) as session:
        if isinstance(session, PiecewiseSession):
            opening = session.open
            session.open = lambda piece, inputs: _Remembered(piece, opening, results)
        return session.run(sample)


@dataclass
class _Remembered(Session):
    piece: Program
    open: Callable[[Program, Sample], Session]
    results: PieceResults

    def run(self, sample: Sample, timed: bool = False) -> Run | Stopped:
        def afresh() -> Run | Stopped:
            with self.open(self.piece, sample) as session:
                return session.run(sample, timed)

        return self.results.of(self.piece, sample, afresh)


def _size(run: Run) -> int:
    return sum(output.nbytes for output in run.outputs if isinstance(output, Tensor))
