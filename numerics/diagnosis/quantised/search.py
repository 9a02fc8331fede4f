"""Each quantised op's effect, and the fewest to leave in float."""

import bisect
import math
import statistics
from collections.abc import Sequence

from numerics._support.logs import Progress
from numerics.diagnosis.quantised.bench import Bench, Ops, Score
from numerics.diagnosis.search.limits import TrialAllowance
from numerics.model.quantised.records import QuantisedOp

_RANKING_CALLS = 4
_SLACK = 1.1
"""Independent errors add in squares. An op is not tried without if that puts the rest this far over."""
_SPREAD_CALLS, _MOST_ROOM = 8, 0.2


class Ranking:
    def __init__(self, bench: Bench, allowance: TrialAllowance, progress: Progress) -> None:
        self._bench, self._progress, self._allowance = bench, progress, allowance
        self._scores: dict[frozenset[QuantisedOp], Score] = {}
        self.in_time = True
        errors = self.score(()).errors
        self.calls = [bench.calls[at] for at in sorted(range(len(errors)), key=lambda at: -errors[at])]
        """The worst first."""
        del self.calls[_RANKING_CALLS:]
        self.alone: dict[QuantisedOp, Score] = {}
        """With that op quantised, and every other in float."""
        for number, op in enumerate(bench.ops, start=1):
            progress(f"quantised op {number} of {len(bench.ops)}")
            self.calls = self.calls if allowance.has_time() else self.calls[:1]
            self.alone[op] = bench.score(set(bench.ops) - {op}, calls=self.calls)
        self.ranked = sorted(bench.ops, key=lambda op: -self.alone[op].overall)

    def score(self, kept: Ops) -> Score:
        if (key := frozenset(kept)) not in self._scores:
            self._progress(f"trying with {len(key)} of the ops in float")
            self._scores[key] = self._bench.score(key)
        return self._scores[key]

    def _may_try(self) -> bool:
        self.in_time = self.in_time and self._allowance.take()
        return self.in_time

    def fewest(self, needed: Ops, limit: float) -> list[QuantisedOp] | None:
        """The shortest run of the worst ops that passes, less each that it can do without."""
        rest = [op for op in self.ranked if op not in needed]
        if not self.score(self.ranked).passed:
            return None
        count = bisect.bisect_left(
            range(len(rest)), True, key=lambda n: self.score([*needed, *rest[:n]]).passed
        )
        kept = [*needed, *rest[:count]]
        for op in reversed(rest[:count]):
            if self._may_go(op, kept, limit) and self._may_try() and self.score(set(kept) - {op}).passed:
                kept.remove(op)
        return kept

    def for_room(self, kept: Ops, limit: float) -> list[QuantisedOp]:
        """The next worst ops, until the worst call is two standard deviations inside the gate.

        The fewest ops meet the gate so narrowly that the next input may not. A few calls show no spread.
        """
        rest, errors = [op for op in self.ranked if op not in kept], self.score(kept).errors
        if len(errors) < _SPREAD_CALLS or not math.isfinite(max(errors)):
            return []
        aim = limit - min(2 * statistics.stdev(errors), _MOST_ROOM * limit)
        tries = (rest[:count] for count in range(min(len(rest), len(kept)) + 1))
        return next((more for more in tries if self.score([*kept, *more]).worst <= aim), [])

    def _may_go(self, op: QuantisedOp, kept: Sequence[QuantisedOp], limit: float) -> bool:
        """With few calls, a trial is cheap enough to make anyway."""
        if len(self._bench.calls) <= _RANKING_CALLS:
            return True
        floor, own = self.score(self.ranked).overall, self.alone[op].overall
        return math.sqrt(max(self.score(kept).overall ** 2 + own**2 - floor**2, 0)) <= _SLACK * limit
