"""The names of modules that a model repeats. This does not import torch."""

import itertools
import re
from collections.abc import Iterable

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def pattern(module: str, outermost: bool = True) -> str:
    """A module's name with a star for its outermost index, or else for each."""
    return _INDEX.sub("*", module, count=int(outermost))


def abridged(modules: Iterable[str]) -> list[str]:
    """Those that differ only in that index as one name, such as `blocks.{0-3,7}.norm`."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(modules):
        alike.setdefault(pattern(name) if _INDEX.search(name) else f"{name}.", []).append(name)
    return [_with_ranges(names) if len(names) > 1 else names[0] or "(root)" for names in alike.values()]


def _with_ranges(names: list[str]) -> str:
    indices = sorted(int(_INDEX.findall(name)[0]) for name in names)
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(indices), lambda e: e[1] - e[0]))
    ranges = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return _INDEX.sub(f"{{{ranges}}}", names[0], count=1)
