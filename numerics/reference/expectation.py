"""Everything that a backend's outputs are held against, computed once and only when asked for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import ClassVar

from torch import Tensor, fx

from numerics._support.errors import OpError
from numerics._support.formats.rounding import roundoff
from numerics._support.time_limits import is_out_of_time
from numerics.model.program.outputs import is_gradient
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.policy.lookup import Policy, Tolerance
from numerics.reference.baseline import Baseline, Draw, SoundRun
from numerics.reference.blocked_sums import BlockedBaseline, blocked_tolerance
from numerics.reference.flips import FixedDecisionRun, Reach, clear_move, flip_moves
from numerics.reference.lineage import Lineage, lineages
from numerics.reference.memo import Memo
from numerics.reference.quantised_runs import QuantisedRun
from numerics.reference.steady_draws import SteadyDraw
from numerics.reference.truth import Truth

Outputs = dict[str, Tensor]


_CLIPPED = 0.6
"""The share of its values' range that a calibrated quantiser is taken to cover at the least."""


@dataclass(frozen=True)
class Unquantised:
    """The outputs of a quantised graph with every op in float."""

    outputs: Mapping[str, Tensor]
    is_exact: bool
    """Whether every weight is the float model's again."""


@dataclass(frozen=True)
class CandidateGraph:
    """A candidate's own graph, which is then the program. The truth is its model's."""

    own: Callable[[], Truth]
    """The file's own graph in float64."""
    unrounded: Callable[[int], Truth]
    """The same with one of several guesses at its weights before rounding."""
    step: str
    """What made the file: `export` or `conversion`."""
    model: Callable[[], "Expectation"]
    """The expectation of the model's own program."""
    unquantised: Callable[[], Unquantised | None]
    """What a quantised graph gives with its quantisers left out. None where they cannot be."""


@dataclass(frozen=True, eq=False)
class Expectation:
    """One program on one sample under one policy: its truth, and what sound arithmetic makes of it."""

    program: Program
    sample: Sample
    """As the program takes it."""
    truth: Truth
    policy: Policy
    seed: int
    backend: str | None = None
    """The backend whose rules hold."""
    memo: Memo = field(default_factory=Memo)
    """The sound runs so far."""
    graph: CandidateGraph | None = None
    uncast: Mapping[fx.Node, Tensor] = field(default_factory=dict)
    """The inputs and weights that their cast overflowed, as they were before it."""
    quantised: str | None = None
    """The format that the run is quantised to, which picks the gate and the noise."""
    narrow_sums: bool = True
    """Whether the noise holds the 16-bit sums in blocks that the policy allows this backend."""
    leeway: float = 1
    """A float32 output that uses less than this much of the baseline's limit is spared the draws."""

    ignores_shifts: ClassVar[bool] = False
    """Whether the outputs only feed a softmax, so that the gate leaves out an error that a row shares."""

    @cached_property
    def blocked_tolerance(self) -> Tolerance | None:
        """That of an op whose 16-bit sums the noise holds, if it holds any."""
        return (
            self.program.derived(blocked_tolerance, self.policy, self.backend) if self.narrow_sums else None
        )

    @cached_property
    def lineage(self) -> dict[str, Lineage]:
        return self.program.derived(lineages, self.policy, self.backend, frozenset(self.truth.unlifted))

    @property
    def _variant(self) -> tuple[str | None, bool]:
        """What tells its draws from others in the same memo."""
        return self.quantised, self.blocked_tolerance is not None

    def baseline(self) -> Outputs:
        """The outputs with each op's exact result rounded once."""
        return self._baseline(hold=False).outputs

    def overflows(self) -> bool:
        return self._baseline(hold=False).overflowed

    def in_range(self) -> SoundRun:
        """The baseline as it would be if no dtype had a largest number."""
        return self._baseline(hold=False, keeps_range=self.overflows())

    def draws(self, count: int, gain: float = 1) -> list[Outputs]:
        """Up to `count` runs in which each op errs at random. One that trips an assertion is left out."""
        return [run.outputs for run in self._draws(count, gain, hold=False)]

    def steady_runs(self, draws: int) -> list[SoundRun]:
        """The baseline and up to `draws` draws, with rounding noise alone: no flips and no overflows."""
        baseline = self._baseline(hold=bool(self.in_range().flips), keeps_range=self.overflows())
        return [baseline, *self._draws(draws, 1, hold=True)]

    def noise_runs(self, draws: int) -> list[SoundRun]:
        """The steady runs, with the baseline's products summed as narrowly as the policy allows."""

        def run() -> SoundRun:
            blocked = BlockedBaseline(self.program, self.policy, self.backend)
            blocked.keeps_range, blocked.uncast = True, self.uncast
            return blocked.beside(self.program, self.sample, self.truth.outcomes, hold=True)

        if self.blocked_tolerance is None or self.quantised:
            return self.steady_runs(draws)
        return [self.memo.kept("blocked", run), *self._draws(draws, 1, hold=True)]

    def run_with_fixed_decisions(self) -> FixedDecisionRun:
        return self.memo.kept(
            "held", lambda: FixedDecisionRun.of(self.program, self.sample, self.truth.outcomes)
        )

    def reach(self, name: str, draws: int) -> Reach | None:
        """How far an output moves if decisions err as in a sound run, or by the factor more either way."""
        factor, truth = self.policy.tables["conformance.factor"].value, self.truth.outputs[name].value
        moves = [move for flip in self.moves_by_flips(name, draws) for move in flip]
        pairs = [(self.in_range(), self.steady_runs(0)[0])]
        for index in range(draws):
            held = self._draw(index, 1, hold=True)
            if held and held.flips and (free := self._draw(index, 1, hold=False)):
                pairs.append((free, held))
        moves += [clear_move(a.outputs[name], b.outputs[name], truth, factor) for a, b in pairs if a is not b]
        own = [move for move in moves if move is not None and move.shape == truth.shape]
        return Reach.of(own, factor * roundoff(self.lineage[name].gate)) if own else None

    def moves_by_flips(self, name: str, draws: int) -> Iterator[list[Tensor | None]]:
        """For each sound run, what flips do to an output at its errors, and at the factor more either way."""
        factor = self.policy.tables["conformance.factor"].value
        for index, steady in enumerate(self.steady_runs(draws)):
            if steady.weighed:
                yield [
                    self.memo.kept(
                        ("flips", index, gain, *self._variant), partial(self._flip_moves, steady, gain)
                    ).get(name)
                    for gain in (1, factor, -factor)
                ]

    def _flip_moves(self, run: SoundRun, gain: float) -> Outputs:
        moves = flip_moves(self.program, self.sample, self.run_with_fixed_decisions(), run, gain)
        # Those of gradients are as large as the model, and only their sizes are read.
        return {name: move.float() if is_gradient(name) else move for name, move in moves.items()}

    def clipped(self) -> Outputs:
        """The outputs where each quantiser has too short a range, and does not round."""
        run = self._quantising(gain=_CLIPPED)
        assert run is not None
        return self.memo.kept("clipped", lambda: run.beside(self.program, self.sample, {}, False).outputs)

    def _quantising(self, seed: int | None = None, gain: float = 1) -> Baseline | None:
        if self.quantised is None:
            return None
        return QuantisedRun(self.program, self.policy, self.backend, self.quantised, seed, gain)

    def _rounding(self, seed: int, gain: float, hold: bool) -> Draw:
        if gain != 1 or (self.truth.outcomes and not hold):
            return Draw(self.program, self.policy, self.backend, seed, gain)
        deviations: dict[int, Tensor] = self.memo.kept(("deviations", *self._variant), dict)
        return SteadyDraw(self.program, self.policy, self.backend, seed, deviations)

    def _baseline(self, hold: bool, keeps_range: bool = False) -> SoundRun:
        def run() -> SoundRun:
            baseline = self._quantising() or Baseline(self.program, self.policy, self.backend)
            baseline.keeps_range, baseline.uncast = keeps_range, self.uncast
            return baseline.beside(self.program, self.sample, self.truth.outcomes, hold)

        return self.memo.kept(("baseline", hold, keeps_range, self.quantised), run)

    def _draws(self, count: int, gain: float, hold: bool) -> list[SoundRun]:
        return [run for index in range(count) if (run := self._draw(index, gain, hold))]

    def _draw(self, index: int, gain: float, hold: bool) -> SoundRun | None:
        outcomes = self.truth.outcomes if hold else {}

        def run() -> SoundRun | None:
            # Far from the user's seed, so that the noise is not a copy of inputs made from it.
            seed = (self.seed + 0x9E3779B9 * (index + 1)) % 2**63
            draw = self._quantising(seed, gain) or self._rounding(seed, gain, hold)
            draw.keeps_range, draw.uncast, draw.narrow_sums = True, self.uncast, self.narrow_sums
            try:
                return draw.beside(self.program, self.sample, outcomes, hold)
            except OpError as error:
                if is_out_of_time(error):
                    raise
                return None

        return self.memo.kept((index, gain, bool(outcomes), *self._variant), run)
