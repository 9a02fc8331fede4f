"""A test's reruns: what each simulates, and which process it runs in.

A fork costs as much as ten small tests, so one serves reruns for as long as they bring no news. Any news is
checked in a new one.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Generator, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pytest
import torch

from numerics.pytest_plugin import devices, internals
from numerics.pytest_plugin.portability.assess import NoAnswerError, Trial
from numerics.pytest_plugin.portability.cases import trial_of
from numerics.pytest_plugin.portability.forks import Fork, can_fork
from numerics.pytest_plugin.portability.guarded_flags import GuardedFlags
from numerics.pytest_plugin.portability.placement import Placement
from numerics.pytest_plugin.portability.rerun_mode import RerunMode
from numerics.pytest_plugin.portability.scenarios import CONTROL, Scenario
from numerics.pytest_plugin.portability.streams import Redrawing, random_ops
from numerics.pytest_plugin.portability.watch import Touched
from numerics.pytest_plugin.runs import FirstRun, Fixture, Mode, Runs, States
from numerics.runners.simulation.conditions import torch_flags
from numerics.runners.simulation.device import Device

_SLOWDOWN, _LEAST_SECONDS = 100, 60


class _Order(NamedTuple):
    """What a fork is sent. The objects are its own copies, which it knows by their `id`."""

    item: int
    scenario: Scenario | None
    places: bool
    asks: bool
    """Whether to find out if the test names its device."""
    states: States


class _Outcome(NamedTuple):
    trial: Trial
    names_device: bool


@dataclass
class _Test:
    item: pytest.Item
    first: FirstRun
    places: bool | None
    """Whether it names its device, so that its other tensors stay on the CPU. None until a rerun shows."""
    known: dict[tuple[Scenario | None, bool], bool]
    """Outcomes that a new fork gave."""


class Reruns:
    """Runs tests again, in a fork where there can be one."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self._flags = runs, GuardedFlags()
        self._random_ops = random_ops()
        self._devices: dict[bool, Device] = {}
        self._items: dict[int, pytest.Item] = {}
        self._test: _Test | None = None
        self._fork: Fork[_Order, _Outcome] | None = None
        self._forked_in: Hashable = None
        self._holders: set[Any] = set()
        """The classes, modules and packages whose fixtures are set up."""

    def again(self, item: pytest.Item, first: FirstRun, scenario: Scenario | None) -> Trial:
        """Under `scenario`, or with no dispatch mode at all."""
        trial = self._trial(item, first, scenario)
        unread = first.touched.unmodelled - first.read.unmodelled
        return replace(trial, unmodelled=trial.unmodelled - unread, guarded=self._flags.of(item))

    def _trial(self, item: pytest.Item, first: FirstRun, scenario: Scenario | None) -> Trial:
        if self._test is None or self._test.first is not first:
            self._test = _Test(item, first, None if devices.mentions_device(item.path) else False, {})
        test = self._test
        if test.places is not None or scenario is None:
            return self._outcome(test, scenario, bool(test.places and scenario)).trial
        if not devices.likely_places(item):
            trial, names_device = self._outcome(test, scenario, False)
            if not names_device and trial.passed == first.passed:
                test.places = False
                return trial
        trial, test.places = self._outcome(test, scenario, True)
        if test.places and trial.passed != first.passed:  # It may be the function mode that it cannot bear.
            test.places = self._outcome(test, CONTROL, True).trial.passed == first.passed
        return trial if test.places else self._outcome(test, scenario, False).trial

    def has_placed(self) -> bool:
        """Whether the reruns of this test saw it name its device."""
        return bool(self._test and self._test.places)

    def finish(self, item: pytest.Item, following: pytest.Item | None) -> None:
        """A fork holds open what the fixtures do, so it ends before them, or once it has seen a failure."""
        is_spoilt = self._test is not None and not all(self._test.known.values())
        staying = set(following.listchain()) if following else set()
        if is_spoilt or not staying >= {*self._holders, item.getparent(pytest.Module) or item.parent}:
            self._close()
        self._holders &= staying
        self._test = None

    def _outcome(self, test: _Test, scenario: Scenario | None, places: bool) -> _Outcome:
        first = test.first
        order = _Order(id(test.item), scenario, places, test.places is None, first.states)
        if not can_fork():
            return self._serve(test, order)
        timeout = _LEAST_SECONDS + _SLOWDOWN * sum(report.duration for report in first.reports)
        is_calm = all(flag == first.passed for flag in test.known.values())
        expected = test.known.get((scenario, places), first.passed if is_calm else None)
        if self._fork and self._forked_in == self._setting(test) and expected is not None:
            with contextlib.suppress(NoAnswerError):
                found = self._fork.ask(order, timeout)
                if found.trial.passed == expected and (
                    not expected or _is_whole(found.trial, first, scenario)
                ):
                    return found
        self._close()
        if id(test.item) not in self._items:
            self._items = {id(item): item for item in (*test.item.session.items, test.item)}
        self._fork, self._forked_in = Fork(functools.partial(self._serve, test)), self._setting(test)
        try:
            found = self._fork.ask(order, timeout)
        except BaseException:
            self._close()
            raise
        test.known[scenario, places] = found.trial.passed
        return found

    def _setting(self, test: _Test) -> Hashable:
        """A fork serves other tests than its own while this stays the same."""
        first = test.first
        is_special = first.snapshot or first.to_rebuild or first.checked or not first.passed
        return (
            id(test.item) if is_special else None,
            (len(sys.modules), len(self._runs.caches.holding), os.getcwd()),
            (torch.get_default_dtype(), torch.is_grad_enabled(), *torch_flags(torch.float16)),
        )

    def _close(self) -> None:
        if self._fork:
            self._fork.close()
        self._fork = None

    def _serve(self, test: _Test, order: _Order) -> _Outcome:
        if order.item == id(test.item):
            item, first = test.item, test.first
        else:
            item, first = self._items[order.item], FirstRun(states=order.states)
        internals.leave_for(item)

        def passes(*modes: Mode) -> bool:
            if (passed := self._runs.again(item, first, list(modes))) is None:
                raise NoAnswerError("it skipped when it was run again")
            return passed

        if (scenario := order.scenario) is None:
            return _Outcome(Trial(passes()), False)
        if scenario.draws is not None:
            hook = Redrawing(scenario.draws, scenario.stream)
            passed = passes(self._random_ops.through(hook))
            return _Outcome(Trial(passed, draws=tuple(hook.made)), False)
        placement = Placement(functools.partial(devices.is_beside, item.path))
        mode = RerunMode(
            scenario, self._device(scenario), self._runs.differences, placement if order.places else None
        )
        passed = passes(mode, placement) if order.places or order.asks else passes(mode)
        inherited = Touched(self._runs.trail.effects(mode.inherited))
        trial = replace(
            trial_of(passed, mode),
            unmodelled=frozenset(mode.lacking),
            run=frozenset(mode.run),
            objections=mode.objections,
            stood_in=frozenset(mode.stood_in),
            inherited=frozenset(inherited.differing | inherited.unmodelled),
            draws=tuple(mode.draws),
        )
        return _Outcome(trial, placement.is_named)

    def _device(self, scenario: Scenario) -> Device:
        """Each remembers what its policy says."""
        if scenario.chosen not in self._devices:
            self._devices[scenario.chosen] = scenario.device(self._runs.differences.cuda)
        return self._devices[scenario.chosen]

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Fixture, request: Any) -> Generator[None, Any, Any]:
        if fixturedef.scope != "function" and self._test is None:
            self._holders.add(request.node)
            self._close()
        return (yield)

    def pytest_sessionfinish(self) -> None:
        self._close()


def _is_whole(trial: Trial, first: FirstRun, scenario: Scenario | None) -> bool:
    """Whether it did all that the first run did, so that nothing left over in the fork can have helped it."""
    ops = first.read.differing | first.read.unmodelled
    return scenario is None or scenario.draws is not None or (ops <= trial.run and not trial.inherited)
