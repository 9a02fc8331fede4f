"""The `functools` caches that hold results which depend on the device."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

_CACHE = type(functools.cache(int))
_WRAPPERS: dict[type, str] = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}
_NOT_THE_USERS = frozenset((*sys.stdlib_module_names, "torch", "numerics", "sympy", "_pytest", "numpy"))


class Caches:
    """Finds such caches, and empties them for a rerun."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._by_code: dict[int, Any] = {}
        self.holding: dict[Any, int] = {}
        """Each cache whose function ran an op that depends on the device, with those effects as bits."""

    def find(self) -> None:
        """Look among the functions and methods of the modules that are new."""
        if len(sys.modules) == len(self._modules):
            return
        names = set(sys.modules)
        for name in names - self._modules:
            if name.partition(".")[0] not in _NOT_THE_USERS:
                for cache in _caches_in(sys.modules.get(name), name):
                    if code := getattr(cache.__wrapped__, "__code__", None):
                        self._by_code[id(code)] = cache
        self._modules = names

    def note(self, bits: int) -> None:
        """Charge the running op's effects to each cached function that it runs in."""
        frame: Any = sys._getframe() if self._by_code else None
        while frame:
            if cache := self._by_code.get(id(frame.f_code)):
                self.holding[cache] = self.holding.get(cache, 0) | bits
            frame = frame.f_back

    def hits(self) -> dict[Any, int]:
        return {cache: cache.cache_info().hits for cache in self.holding}

    def used_since(self, hits: dict[Any, int]) -> int:
        """The effects behind the values that were handed out since `hits` was taken."""
        used = (self.holding[cache] for cache, count in hits.items() if cache.cache_info().hits != count)
        return functools.reduce(int.__or__, used, 0)

    def empty(self) -> None:
        for cache in self.holding:
            cache.cache_clear()


def _caches_in(holder: Any, module: str, depth: int = 0) -> Iterator[Any]:
    """Only types are asked, since a lazy module or a proxy acts on any attribute that is read."""
    try:
        members = list(object.__getattribute__(holder, "__dict__").values())
    except AttributeError:
        return
    for member in members:
        kind = type(member)
        value = getattr(member, _WRAPPERS[kind]) if kind in _WRAPPERS else member
        if type(value) is _CACHE:
            yield value
        elif not depth and issubclass(kind, type) and vars(value).get("__module__") == module:
            yield from _caches_in(value, module, depth + 1)
