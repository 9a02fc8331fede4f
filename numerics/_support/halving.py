"""The one search by halves: which few items of many are the ones that matter?"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def halves(items: Sequence[T]) -> Sequence[Sequence[T]]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def failing_items(
    items: Sequence[T],
    clears: Callable[[Sequence[T]], bool],
    split: Callable[[Sequence[T]], Sequence[Sequence[T]]] = halves,
) -> Iterator[T]:
    """Yield, in order, each item that `clears` refuses even by itself.

    `clears` is offered all the items, and then the parts of each group that it refuses. It may act on a
    group that it accepts, as by taking it out of a plan, so that later groups are tried without it.
    """
    if not items or clears(items):
        return
    if len(items) == 1:
        yield items[0]
        return
    for part in split(items):
        yield from failing_items(part, clears, split)
