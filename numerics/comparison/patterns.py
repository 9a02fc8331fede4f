"""What the failing samples have in common."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from numerics.comparison.samples import Samples
from numerics.reference.judge.records import FAIL, PASS

_LISTED = 5
_TILES = 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024


def pattern_of(verdicts: Sequence[str], samples: Samples, names: Sequence[str]) -> str | None:
    """Say what sets the failing samples apart from the passing ones. `names` are the input tensors'."""
    failing, passing = (
        [at for at, verdict in enumerate(verdicts) if verdict == word] for word in (FAIL, PASS)
    )
    if not failing or not passing:
        return None
    features: dict[str, dict[int, Any]] = {}
    for index in (*failing, *passing):
        for name, shape in zip(names, samples.shapes[index], strict=False):
            for dim, size in enumerate(shape):
                features.setdefault(f"{name}.shape[{dim}]", {})[index] = size
    found = [
        text for name, values in features.items() if (text := _separating(name, values, failing, passing))
    ]
    found += [text for name, values in features.items() if (text := _baked(name, values, failing, passing))]
    order = _place_in_order(failing, passing)
    return ", and ".join(filter(None, (*found[:1], order))) or None


def _separating(
    name: str, values: Mapping[int, int], failing: Sequence[int], passing: Sequence[int]
) -> str | None:
    bad, good = ({values[at] for at in group if at in values} for group in (failing, passing))
    if not bad or not good or bad & good:
        return None
    if len(bad) == 1:
        return f"they alone have {name} = {min(bad)}"
    if min(bad) > max(good) or max(bad) < min(good):
        return f"they alone have {name} " + (f">= {min(bad)}" if min(bad) > max(good) else f"<= {max(bad)}")
    for step in _TILES:
        if all(size % step for size in bad) and not any(size % step for size in good):
            return f"they alone have a {name} that is no multiple of {step}"
    repeated = len(bad) < len(failing) and len(bad) <= _LISTED
    return f"they alone have {name} in {sorted(bad)}" if repeated else None


def _baked(
    name: str, values: Mapping[int, int], failing: Sequence[int], passing: Sequence[int]
) -> str | None:
    """The mark of a size that was baked in: one size passes, and every other fails."""
    good = {values.get(at) for at in passing}
    if len(good) > 1 or None in good or any(values.get(at) in good for at in failing):
        return None
    return f"they alone have {name} other than {good.pop()}"


def _place_in_order(failing: Sequence[int], passing: Sequence[int]) -> str | None:
    if len(failing) == 1 and failing[0]:
        return None
    if min(failing) > max(passing):
        return f"every call from sample {min(failing)} on fails"
    if max(failing) < min(passing):
        return (
            "only the first call fails"
            if failing == [0]
            else f"only the calls up to sample {max(failing)} fail"
        )
    return None


def size_rule(bad: Set[int], good: Set[int]) -> str | None:
    """What tells some sizes from the others, such as `not a multiple of 32`, if anything plain does."""
    if len(bad) == 1 or not good:
        return None
    if min(bad) > max(good) or max(bad) < min(good):
        return f"{min(bad):,} or more" if min(bad) > max(good) else f"{max(bad):,} or less"
    if len(good) == 1:
        return f"not {min(good):,}"
    for least in sorted({1, min(bad)}):
        for step in _TILES:
            if all(size % step for size in bad) and not any(size % step for size in good if size >= least):
                rule = f"not a multiple of {step}" if step > 2 else "odd"
                return rule if least <= step else f"{least:,} or more, and {rule}"
    return None
