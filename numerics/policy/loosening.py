"""Whether a changed setting lets through something that was refused before.

A change that cannot be ordered is `UNORDERED`, and so is that of any setting with no entry here. That
counts as a loosening, so a new setting can raise a false alarm but cannot slip past.
"""

import math
from collections.abc import Callable
from typing import Any

from numerics._support.formats.floats import FORMATS
from numerics.policy.catalog.lint_rules import SEVERITIES
from numerics.policy.lookup import Decisions
from numerics.policy.ops import lineage
from numerics.policy.schema import OVERRIDES

LOOSER, TIGHTER, UNORDERED, NEUTRAL = "loosens", "tightens", "may loosen", "no effect"

_ROOM: dict[str, Callable[[Any], float]] = {
    "cosine": lambda value: -value,
    "tf32": bool,
    "strict_nans": lambda value: not value,
    "widest": lambda value: math.inf if value is None else FORMATS[value].precision,
    **dict.fromkeys(("relative_l2", "factor", "floor_ulp"), float),
    **dict.fromkeys(("max_segments", "max_recompiles"), lambda value: math.inf if value is None else value),
    **dict.fromkeys(("output_factor", "sum_factor", *OVERRIDES), lambda value: value or 0),
}
"""How much a value allows."""


def _by_room(before: float, after: float) -> str:
    return LOOSER if after > before else TIGHTER if after < before else NEUTRAL


def table_effect(name: str, before: Any, after: Any) -> str:
    """For a setting outside rules, by its dotted name."""
    table, _, key = name.rpartition(".")
    if table == "lint.severity":
        # A rule may lower single findings, unless the policy sets its severity.
        return _by_room(*(-SEVERITIES.index(value) - 0.5 * given for value, given in (before, after)))
    if key == "forbid_fallback":
        return LOOSER if not _forbids(after, before) else NEUTRAL if _forbids(before, after) else TIGHTER
    return _by_room(_ROOM[key](before), _ROOM[key](after)) if key in _ROOM else UNORDERED


def _forbids(ours: Any, theirs: Any) -> bool:
    """Whether one `forbid_fallback` forbids all that another does."""
    if ours is True or not theirs:
        return True
    return theirs is not True and all(set(lineage(op)) & set(ours or ()) for op in theirs)


def rule_effect(role: str, key: str, dtype: str, before: Decisions, after: Decisions) -> str:
    """For one setting of the rules, given all that each policy decides at one site."""
    if key == "source":
        return NEUTRAL
    if role != "require":
        return UNORDERED  # It changes the device or the program, so other things pass and fail.
    old, new = (side[key].value if key in side else None for side in (before, after))
    if key == "accumulate":
        return _accumulator_effect(old, new, dtype)
    overridden = [bool(side.keys() & set(OVERRIDES)) for side in (before, after)]
    if key in OVERRIDES and not all(overridden):
        exact = overridden[1] and not any(
            after[override].value for override in OVERRIDES if override in after
        )
        # An op with no class has no factors, and is inconclusive until it has a tolerance.
        return TIGHTER if exact and "sum_factor" in before else UNORDERED
    return _by_room(_ROOM[key](old), _ROOM[key](new)) if key in _ROOM else UNORDERED


def _accumulator_effect(old: str | None, new: str | None, dtype: str) -> str:
    if new is None:
        return LOOSER
    if new == "float64" and dtype in FORMATS and dtype != "float64":
        return UNORDERED  # Sums must be better, but a detour through float64 is no longer a finding.
    implied = old or ("float64" if dtype == "float64" else "float32")
    first, second = FORMATS[implied], FORMATS[new]
    return LOOSER if second.precision < first.precision else UNORDERED if second.max < first.max else TIGHTER
