"""The margin: how many times larger the inputs can be before an output misses its gate."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from torch import fx

from numerics._support.errors import NumericsError, OpError
from numerics._support.formats.floats import FORMATS
from numerics.comparison.exploring.space import Edits
from numerics.comparison.exploring.trials import Trials
from numerics.comparison.exploring.values import scaling
from numerics.comparison.reference import NoReferenceError
from numerics.model.program.nodes import info, op_of, origin_of
from numerics.policy.ops import family
from numerics.reference.baseline import Baseline
from numerics.reference.expectation import Expectation
from numerics.reference.judge.explored import Finding
from numerics.reference.judge.judge import gate_error

_CLOSE = 1.1
_FARTHEST = 2.0**16


def find_margin(
    trials: Trials, dtype: str, attempt: Callable[[Edits], Finding | None], budget: int
) -> tuple[float | None, str | None]:
    """The margin, and a sentence on it. None where the model's own domain ends first, or nothing ends."""
    space = trials.space
    domains = [space.domains[place] for place in space.places("real")]
    if not domains or not (size := max(abs(end) for domain in domains for end in domain.seen)):
        return None, None
    # What is judged is never called outside the user's range, so sound arithmetic stands in for it there.
    is_run = not any(domain.limits for domain in domains)

    def expected(factor: float) -> Expectation | None:
        with contextlib.suppress(NoReferenceError, NumericsError):
            if sample := space.made((scaling(space, factor),), within_limits=False):
                return trials.expectation(sample)
        return None

    def holds(factor: float) -> bool | None:
        if is_run:
            finding = attempt((scaling(space, factor),))
            return (finding.is_adequate and not finding.failure) if finding else None
        with contextlib.suppress(OpError):
            if expectation := expected(factor):
                return gate_error(expectation, list(expectation.baseline().values()))[1]
        return None

    low, high = 1.0, max(_FARTHEST, 2 * FORMATS["float16"].max / size if dtype == "float16" else 0)
    if not budget or (verdict := holds(high)):
        return None, None
    for _ in range(budget - 1):
        if high / low <= _CLOSE:
            break
        found = holds(middle := math.sqrt(low * high))
        low, high, verdict = (middle, high, verdict) if found else (low, middle, found)
    if verdict is None:
        return None, None
    step = 10.0 ** (math.floor(math.log10(low)) - 1)
    margin = float(f"{low // step * step:.2g}")
    cause = (expectation := expected(high)) and _first_overflow(expectation)
    words = f"{dtype} holds until the inputs are {margin:,g} times as large"
    words += f", when {cause} overflows" if cause else ", when its error passes the gate"
    return margin, words if is_run else f"{words} (in sound arithmetic, and not run)"


class _OverflowFinder(Baseline):
    first: fx.Node | None = None

    def seen(self, node: fx.Node, value: Any) -> Any:
        self.first = self.first or (node if self._overflowed else None)
        return value


def _first_overflow(expectation: Expectation) -> str | None:
    if inputs := [node for node in expectation.uncast if node.op == "placeholder"]:
        return f"the input {info(inputs[0]).label or inputs[0].name} itself"
    finder = _OverflowFinder(expectation.program, expectation.policy, expectation.backend)
    with contextlib.suppress(OpError):
        finder.run(expectation.program, expectation.sample.tensors)
    if not (node := finder.first):
        return None
    return origin_of(node).name or ".".join(filter(None, (info(node).module, family(op_of(node)))))
