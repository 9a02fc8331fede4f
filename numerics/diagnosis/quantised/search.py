"""Each quantised op's effect, and the fewest to leave in float."""

import bisect
import math
import statistics

from numerics._support.logs import Progress
from numerics.diagnosis.quantised.knobs import Ops, QuantiserKnobs, Score
from numerics.diagnosis.search.minimise import Minimiser
from numerics.model.quantised.records import QuantisedOp

_RANKING_CALLS = 4
_SLACK = 1.1
"""Independent errors add in squares. An op is not tried without if that puts the rest this far over."""
_SPREAD_CALLS, _MOST_ROOM = 8, 0.2


class Ranking:
    """The ops by the error that each causes alone."""

    def __init__(self, knobs: QuantiserKnobs, progress: Progress) -> None:
        self._knobs = knobs
        self.in_time = True
        errors = self._knobs(()).errors
        self.calls = [knobs.cached[at] for at in sorted(range(len(errors)), key=lambda at: -errors[at])]
        """The worst first."""
        del self.calls[_RANKING_CALLS:]
        self.alone: dict[QuantisedOp, Score] = {}
        """With that op quantised, and every other in float."""
        for number, op in enumerate(knobs.ops, start=1):
            progress(f"quantised op {number} of {len(knobs.ops)}")
            self.calls = self.calls if knobs.budget.has_time() else self.calls[:1]
            self.alone[op] = knobs.score(set(knobs.ops) - {op}, calls=self.calls)
        self.ranked = sorted(knobs.ops, key=lambda op: -self.alone[op].overall)

    def fewest(self, needed: Ops, limit: float) -> list[QuantisedOp] | None:
        """The shortest run of the worst ops that passes, less each that it can do without."""
        rest = [op for op in self.ranked if op not in needed]
        if not self._knobs(self.ranked).passed:
            return None
        count = bisect.bisect_left(
            range(len(rest)), True, key=lambda n: self._knobs([*needed, *rest[:n]]).passed
        )
        minimiser = Minimiser(self._knobs, [*needed, *rest[:count]])
        for op in reversed(rest[:count]):
            if self._may_go(op, minimiser.kept, limit):
                minimiser.drop([op])
        self.in_time = minimiser.is_minimal
        return [op for op in (*needed, *rest) if op in minimiser.kept]

    def for_room(self, kept: Ops, limit: float) -> list[QuantisedOp]:
        """The next worst ops, until the worst call is two standard deviations inside the gate.

        The fewest ops meet the gate so narrowly that the next input may not. A few calls show no spread.
        """
        rest, errors = [op for op in self.ranked if op not in kept], self._knobs(kept).errors
        if len(errors) < _SPREAD_CALLS or not math.isfinite(max(errors)):
            return []
        aim = limit - min(2 * statistics.stdev(errors), _MOST_ROOM * limit)
        tries = (rest[:count] for count in range(min(len(rest), len(kept)) + 1))
        return next((more for more in tries if self._knobs([*kept, *more]).error <= aim), [])

    def _may_go(self, op: QuantisedOp, kept: Ops, limit: float) -> bool:
        """With few calls, a trial is cheap enough to make anyway."""
        if len(self._knobs.cached) <= _RANKING_CALLS:
            return True
        floor, own = self._knobs(self.ranked).overall, self.alone[op].overall
        return math.sqrt(max(self._knobs(kept).overall ** 2 + own**2 - floor**2, 0)) <= _SLACK * limit
