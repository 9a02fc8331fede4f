"""Every use of pytest's private APIs. Pytest has no public way to run a test twice."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import pytest
from _pytest.assertion import rewrite
from _pytest.runner import runtestprotocol
from torch import Tensor

_REPORTING = (
    "pytest_runtest_logreport",
    "pytest_exception_interact",
    "pytest_warning_recorded",
    "pytest_enter_pdb",
    "pytest_assertrepr_compare",
)


def run_unreported(item: pytest.Item) -> list[pytest.TestReport]:
    """Set the test up, call it and tear it down. Fixtures wider than a function stay."""
    if getattr(item, "_instance", None) is not None:  # A method gets a new `self`.
        del item._instance  # type: ignore[attr-defined]
        item._obj = None  # type: ignore[attr-defined]
    return runtestprotocol(item, log=False, nextitem=item.parent)  # type: ignore[arg-type]


def leave_for(item: pytest.Item) -> None:
    """Step out of the class of the test that ran last, if `item` is not in it."""
    item.session._setupstate.teardown_exact(item)


def has_more_to_tear_down(item: pytest.Item, following: pytest.Item | None) -> bool:
    stops = item.session.shouldfail or item.session.shouldstop
    return following is None or following.parent is not item.parent or bool(stops)


def finish_teardown(item: pytest.Item, following: pytest.Item | None) -> pytest.TestReport | None:
    """Tear down what `following` does not need. Gives a report only if that fails."""
    capture = item.config.pluginmanager.getplugin("capturemanager")
    following = None if item.session.shouldfail or item.session.shouldstop else following
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        call = pytest.CallInfo.from_call(
            lambda: item.session._setupstate.teardown_exact(following),
            "teardown",
            (KeyboardInterrupt, pytest.exit.Exception),
        )
    return item.ihook.pytest_runtest_makereport(item=item, call=call) if call.excinfo else None


@contextlib.contextmanager
def muted(item: pytest.Item) -> Iterator[list[pytest.TestReport]]:
    """Keep reports from every plugin. Those that subtests send while they run are collected instead."""
    config = item.config
    manager: Any = config.pluginmanager
    # Catching logs takes most of a small test's time, and only `caplog` would see them.
    idle = None if "caplog" in getattr(item, "fixturenames", ()) else "logging-plugin"
    execute, held = manager._inner_hookexec, []

    def filtered(name: str, methods: Any, kwargs: Any, firstresult: bool) -> Any:
        if name == "pytest_runtest_logreport":
            held.append(kwargs["report"])
        if name.startswith("pytest_runtest_"):
            methods = [method for method in methods if method.plugin_name != idle]
        return [] if name in _REPORTING else execute(name, methods, kwargs, firstresult)

    show = rewrite._saferepr

    def briefly(obj: object) -> str:
        """Printing the tensors of a failed `assert` is slow under a dispatch mode, and nobody reads them."""
        return "tensor" if type(obj) is Tensor else show(obj)

    manager._inner_hookexec, rewrite._saferepr = filtered, briefly
    style, config.option.tbstyle = config.option.tbstyle, "native"  # The others parse each file on the stack.
    try:
        yield held
    finally:
        manager._inner_hookexec, config.option.tbstyle, rewrite._saferepr = execute, style, show


def active_fixtures(item: pytest.Item) -> list[pytest.FixtureDef[Any]]:
    """The fixtures of the running test, each after those that it requests."""
    return list(getattr(getattr(item, "_request", None), "_fixture_defs", {}).values())


def fixtures_named(name: str, item: pytest.Item) -> list[pytest.FixtureDef[Any]]:
    """Those that the test could ask for."""
    return list(item.session._fixturemanager.getfixturedefs(name, item) or ())


@contextlib.contextmanager
def rebuilt(fixtures: Iterable[pytest.FixtureDef[Any]], requests: dict[Any, Any]) -> Iterator[None]:
    """Have wide fixtures set up anew inside the block, and give them their old values back after it."""
    saved = [(fixture, fixture.cached_result, fixture._finalizers) for fixture in fixtures]
    for other, _, _ in saved:
        other.cached_result, other._finalizers = None, []  # type: ignore[misc]
    try:
        yield
    finally:
        for other, result, finalizers in reversed(saved):
            with contextlib.suppress(Exception):
                other.finish(requests[other])
            other.cached_result, other._finalizers = result, finalizers
