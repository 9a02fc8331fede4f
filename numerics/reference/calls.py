"""A call of an op, read by the names in its schema."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numerics._support.torch_internals import Args, Kwargs, OpOverload, named_arguments
from numerics.policy.ops import family


@dataclass(frozen=True)
class NamedCall:
    """An op with its arguments."""

    op: OpOverload
    args: Args
    kwargs: Kwargs

    @cached_property
    def name(self) -> str:
        return family(str(self.op))

    @cached_property
    def given(self) -> dict[str, Any]:
        return named_arguments(self.op, self.args, self.kwargs)

    @property
    def first(self) -> Any:
        return next(iter(self.given.values()))
