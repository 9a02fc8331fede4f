"""The one search for the fewest changes that pass, over any kind of knobs."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from numerics._support.halving import failing_items, halves
from numerics._support.logs import Progress
from numerics.diagnosis.search.limits import Budget
from numerics.reference.judge.records import INCONCLUSIVE, PASS, Result

T = TypeVar("T", bound=Hashable)
Group = TypeVar("Group", bound=Collection[Any])


@dataclass(frozen=True)
class Outcome:
    """How one trial went."""

    passed: bool
    error: float
    """The worst relative L2 over the outputs. NaN if the trial did not run, or could not be judged."""

    @classmethod
    def of(cls, result: Result) -> "Outcome":
        is_judged = result.stage == "compare" and result.verdict != INCONCLUSIVE
        return cls(result.verdict == PASS, result.relative_l2 if is_judged else math.nan)

    @property
    def failed(self) -> bool:
        """Whether it was seen to be wrong. One that did not run shows nothing."""
        return not self.passed and not math.isnan(self.error)


class Knobs(Generic[T]):
    """Changes that can each be made or not. A subclass says what a trial is, and each is made once."""

    def __init__(self, budget: Budget, progress: Progress) -> None:
        self.budget, self._progress = budget, progress
        self._outcomes: dict[frozenset[T], Outcome] = {}

    def trial(self, chosen: frozenset[T]) -> Outcome:
        raise NotImplementedError

    def __call__(self, chosen: Iterable[T]) -> Outcome:
        if (key := frozenset(chosen)) not in self._outcomes:
            self._progress(str(self.budget))
            self._outcomes[key] = self.trial(key)
        return self._outcomes[key]

    def may_try(self, chosen: Iterable[T]) -> bool:
        """Whether a trial that only refines the answer may still be made."""
        return frozenset(chosen) in self._outcomes or self.budget.take()

    def count_without_evidence(self) -> int:
        """How many of the trials so far neither passed nor were seen to fail."""
        return sum(not (outcome.passed or outcome.failed) for outcome in self._outcomes.values())


class Minimiser(Generic[T]):
    """Takes items out of a set that passes, for as long as it still does."""

    def __init__(
        self, knobs: Knobs[T], start: Iterable[T], limit: float = math.inf, is_free: bool = False
    ) -> None:
        """A smaller set must also err by no more than `limit`. With `is_free`, no trial is counted."""
        self.kept = frozenset(start)
        self.finished = True
        """Whether the budget has sufficed so far."""
        self.unproven: set[T] = set()
        """The items that stayed only because the last trial without them did not run."""
        self._knobs, self._limit, self._is_free = knobs, limit, is_free

    @property
    def is_minimal(self) -> bool:
        """Whether what is kept was seen to be needed."""
        return self.finished and self.unproven.isdisjoint(self.kept)

    def drop(self, items: Iterable[T]) -> bool:
        """Take these out if the rest passes. False if they must stay."""
        if not (rest := self.kept.difference(items)):
            return not self.finished
        self.finished = self.finished and (self._is_free or self._knobs.may_try(rest))
        if not self.finished:
            return True
        if (outcome := self._knobs(rest)).passed and not outcome.error > self._limit:
            self.kept = rest
        elif outcome.passed or outcome.failed:
            self.unproven -= self.kept - rest
        else:
            self.unproven |= self.kept - rest
        return self.kept is rest

    def needed(
        self, groups: Sequence[Group], split: Callable[[Sequence[Group]], Sequence[Sequence[Group]]] = halves
    ) -> Iterator[Group]:
        """Drop groups of items by halves, and yield each that cannot go."""
        return failing_items(groups, lambda some: self.drop(itertools.chain(*some)), split)


def minimise(knobs: Knobs[T], items: Sequence[T], most: int | None = None) -> Minimiser[T]:
    """Start from all of `items`, and try the earlier ones without first. Stop once `most` are needed."""
    minimiser = Minimiser(knobs, items)
    list(itertools.islice(minimiser.needed([[item] for item in items]), most))
    return minimiser
