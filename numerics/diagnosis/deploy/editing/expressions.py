"""Which expression of the user's source runs each op, as one eager run shows."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from numerics.diagnosis.search.plans import FixRule
from numerics.model.casts.patching.choices import described
from numerics.model.program.locations import calling_frame
from numerics.model.program.nodes import info

Line = tuple[str | None, int | None]
Span = tuple[int | None, ...]
"""The first and last line, and then the columns, as `co_positions` gives them."""


@dataclass
class Expression:
    """One call of torch in the user's source."""

    kind: str
    """How it treats dtypes, as `kind_of` says."""
    is_float: bool
    names: Mapping[str, Any]
    """What was in scope when it first ran."""
    is_kept: bool = False


def value_at(path: str, scope: Mapping[str, Any]) -> Any:
    """What a dotted name stands for, or None."""
    first, *rest = path.split(".")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), rest, scope.get(first))


class ExpressionWatcher(TorchFunctionMode):
    """Notes each call of torch in the functions that hold one of `lines`."""

    def __init__(self, lines: Collection[Line]) -> None:
        super().__init__()
        self._lines = lines
        self._watched: dict[CodeType, bool] = {}
        self.found: dict[CodeType, dict[Span, Expression]] = {}
        self._runs: dict[tuple[Line, str], list[Expression]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, frame = func(*args, **(kwargs or {})), calling_frame()
        if (code := frame.f_code) not in self._watched:
            self._watched[code] = any((code.co_filename, line) in self._lines for *_, line in code.co_lines())
        if self._watched[code] and isinstance(result, Tensor):
            kind, *_, ops = described(getattr(func, "__module__", None) or "", getattr(func, "__name__", ""))
            span = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
            new = Expression(
                kind, result.is_floating_point(), ChainMap(dict(frame.f_locals), frame.f_globals)
            )
            expression = self.found.setdefault(code, {}).setdefault(span, new)
            for op in ops:
                self._runs.setdefault(((code.co_filename, frame.f_lineno), op), []).append(expression)
        return result

    def mark(self, ops: Iterable[fx.Node], is_kept: Callable[[fx.Node], bool]) -> bool:
        """Pair the graph's ops with the calls, in order. False if a kept op has no expression."""
        places: dict[tuple[Line, str], list[bool]] = {}
        for node in ops:
            places.setdefault(((info(node).file, info(node).line), FixRule.of(node, "").op), []).append(
                is_kept(node)
            )
        for place, flags in ((place, flags) for place, flags in places.items() if any(flags)):
            if not (runs := self._runs.get(place)):
                return False
            for expression in itertools.compress(runs, flags) if len(runs) == len(flags) else runs:
                expression.is_kept = True
        return True
