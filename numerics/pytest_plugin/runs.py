"""Running one test under a dispatch mode, and again with the same random numbers."""

import contextlib
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import pytest

from numerics.model.program.state import RandomState
from numerics.pytest_plugin import internals
from numerics.pytest_plugin.portability.caches import Caches
from numerics.pytest_plugin.portability.snapshot import Snapshot
from numerics.pytest_plugin.portability.trail import Tracks, Trail
from numerics.pytest_plugin.portability.unseen import noticing_unseen
from numerics.pytest_plugin.portability.watch import Differences, Touched
from numerics.runners.simulation.device import Device

Fixture = pytest.FixtureDef[Any]
States = dict[str | int, RandomState]
"""The generators at the start of each phase, and of each fixture by its `id`."""
Mode = AbstractContextManager[Any]
_CHECK = "check_numerics"


@dataclass
class FirstRun:
    """How a test went when pytest ran it, and what a rerun must start from."""

    reports: list[pytest.TestReport] = field(default_factory=list)
    subtests: list[pytest.TestReport] = field(default_factory=list)
    touched: Touched = field(default_factory=Touched)
    read: Touched = field(default_factory=Touched)
    """Only the ops behind the values that it looked at."""
    fixtures: list[Fixture] = field(default_factory=list)
    """Those that outlive the test."""
    to_rebuild: list[Fixture] = field(default_factory=list)
    """Those of them whose values depend on the device."""
    snapshot: Snapshot = field(default_factory=Snapshot)
    """The test's parameters and wide fixtures, as it found them."""
    checked: list[Any] = field(default_factory=list)
    """What `check_numerics` returned."""
    states: States = field(default_factory=dict)

    @property
    def passed(self) -> bool | None:
        return outcome([*self.reports, *self.subtests])


def outcome(reports: list[pytest.TestReport]) -> bool | None:
    """Whether the test's own code passed, whatever an xfail mark makes of that. None for a skip."""
    if any(report.skipped and hasattr(report, "wasxfail") for report in reports):
        return False
    if any(report.failed and not str(report.longrepr).startswith("[XPASS(strict)]") for report in reports):
        return False
    return None if all(report.skipped or report.when != "call" for report in reports) else True


class _CheckedOnce:
    """Stands for `check_numerics`. A case has a verdict of its own, so a rerun only gets its result again."""

    def __init__(self, check: Any, results: list[Any], is_first: bool) -> None:
        self._check, self._results = check, results
        self._earlier = [] if is_first else list(results)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._earlier:
            return self._earlier.pop(0)
        self._results.append(self._check(*args, **kwargs))
        return self._results[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._check, name)


class Runs:
    """A plugin: its hooks put the current modes around a test's set-up, call and teardown."""

    def __init__(self, cuda: Device) -> None:
        self.differences, self.caches = Differences(cuda), Caches()
        self.trail = Trail(self.differences, self.caches)
        self._modes: list[Mode] = []
        self._run, self._is_first = FirstRun(), False
        self._states: States = {}
        """Those of the wide fixtures."""
        self._by_fixture: dict[Fixture, Tracks] = {}
        self._requests: dict[Fixture, Any] = {}
        self._wide_values: dict[str, Any] = {}

    def first(self, item: pytest.Item, watched: bool = True) -> FirstRun:
        """The run that counts."""
        run = FirstRun()
        run.snapshot.add(getattr(getattr(item, "callspec", None), "params", None))
        for name in getattr(item, "fixturenames", ()):
            run.snapshot.add(self._wide_values.get(name))
        self._run, self._is_first, self._modes = run, True, [self.trail] * watched
        try:
            with self._tracking(watched) as tracks, noticing_unseen(self.trail.unseen):
                run.reports = internals.run_unreported(item)
        finally:
            self._run, self._is_first, self._modes = FirstRun(), False, []
        unseen = frozenset(self.trail.unseen)
        run.touched = Touched(self.trail.effects(tracks.run), unseen)
        run.read = Touched(self.trail.effects(tracks.read), unseen)
        return run

    def again(self, item: pytest.Item, first: FirstRun, modes: list[Mode]) -> bool | None:
        self._run, self._modes, state = first, modes, RandomState.now()
        self.caches.empty()
        try:
            with (
                internals.muted(item) as subtests,
                first.snapshot.rewound(),
                internals.rebuilt(first.to_rebuild, self._requests),
            ):
                return outcome([*internals.run_unreported(item), *subtests])
        finally:
            self._run, self._modes = FirstRun(), []
            self.caches.empty()
            state.restore()

    def finish_teardown(
        self, item: pytest.Item, following: pytest.Item | None
    ) -> tuple[pytest.TestReport | None, set[str]]:
        """A report if the wide fixtures that end here fail, and the ops behind the values that they read."""
        if not internals.has_more_to_tear_down(item, following):
            return None, set()
        with self._tracking() as tracks, self.trail:
            failure = internals.finish_teardown(item, following)
        read = Touched(self.trail.effects(tracks.read))
        return failure, read.differing | read.unmodelled

    @contextlib.contextmanager
    def _tracking(self, watched: bool = True) -> Iterator[Tracks]:
        self.caches.find()
        tracks = self.trail.tracks = Tracks()
        self.trail.unseen, hits = set(), self.caches.hits()
        with self.trail.noticing_reads() if watched else contextlib.nullcontext():
            yield tracks
        cached = self.caches.used_since(hits)
        tracks.add(Tracks(cached, cached))

    def _same_numbers(self, step: str | int, states: States) -> None:
        if self._is_first:
            states[step] = RandomState.now()
        elif step in states:
            states[step].restore()

    def _phase(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        with contextlib.ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(mode)
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._same_numbers("setup", self._run.states)
        return (yield from self._phase())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._same_numbers("call", self._run.states)
        if _CHECK in (arguments := getattr(item, "funcargs", {})):
            arguments[_CHECK] = _CheckedOnce(arguments[_CHECK], self._run.checked, self._is_first)
        try:
            return (yield from self._phase())
        finally:
            if self._is_first:
                self._note_fixtures(item)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        return (yield from self._phase())

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Fixture, request: Any) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            # The numbers follow from those at set-up, unless a wide fixture has drawn some since.
            if self._run.fixtures or not self._is_first:
                self._same_numbers(id(fixturedef), self._run.states)
            return (yield)
        state = RandomState.now()
        self._same_numbers(id(fixturedef), self._states)
        if not self._is_first:
            try:
                return (yield)
            finally:
                state.restore()
        # What a wide fixture touches counts for every test that uses it, not just for the first.
        self._run.fixtures.append(fixturedef)
        outer, self.trail.tracks = self.trail.tracks, Tracks()
        self._by_fixture[fixturedef], self._requests[fixturedef] = self.trail.tracks, request
        try:
            value = self._wide_values[fixturedef.argname] = yield
        finally:
            self.trail.tracks = outer
        request.addfinalizer(lambda: self._wide_values.pop(fixturedef.argname, None))
        self._run.snapshot.add(value)
        return value

    def _note_fixtures(self, item: pytest.Item) -> None:
        run = self._run
        run.fixtures = [other for other in internals.active_fixtures(item) if other in self._by_fixture]
        for fixture in run.fixtures:
            tracks = self._by_fixture[fixture]
            self.trail.tracks.add(tracks)
            if tracks.run or any(other.argname in fixture.argnames for other in run.to_rebuild):
                run.to_rebuild.append(fixture)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_first:
            self._run.subtests.append(report)
