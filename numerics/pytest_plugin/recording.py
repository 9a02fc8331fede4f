"""`--numerics-record`, and the same inputs for a test when it is recorded and when it is replayed."""

import base64
import contextlib
import zlib
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from numerics._support.errors import NumericsError
from numerics.pytest_plugin import options
from numerics.pytest_plugin.cases import backend_of, split_id

if TYPE_CHECKING:
    from numerics.comparison.request import Request
    from numerics.model.program.state import RandomState
    from numerics.runners.backends.base import Backend
    from numerics.runners.recording.entries import Files
    from numerics.runners.recording.replay import Replay

_REPLAY = "replay:"
_SENT = "numerics_recorded"
_PENDING = pytest.StashKey[list["Files"]]()


def register(config: pytest.Config) -> None:
    config.pluginmanager.register(_Cases(config), "numerics-recorded-cases")
    if _records(config) and not hasattr(config, "workerinput"):
        with options.as_usage_error():
            config.pluginmanager.register(_Writer(config), "numerics-recording")


def _records(config: pytest.Config) -> bool:
    return bool(config.getoption("numerics_record", None))


def _replays(config: pytest.Config, also: str | None = None) -> list["Replay"]:
    names = [name for name in (also, *options.choices(config).backends) if _is_replay(name)]
    if not names:
        return []
    from numerics.runners.recording.replay import Replay

    return [
        replay
        for name in names
        for replay in Replay.named(options.anchored(str(name), config)[len(_REPLAY) :])
    ]


def _is_replay(name: str | None) -> bool:
    return name is not None and name.lower().startswith(_REPLAY)


def recorded_cuda(config: pytest.Config, case: str) -> "Backend | None":
    """The first recording of `cuda` among the run's backends."""
    return next((replay.for_case(case) for replay in _replays(config) if replay.name == "cuda"), None)


def for_case(item: pytest.Item, request: "Request", case: str) -> "Request":
    sink = item.stash.setdefault(_PENDING, []).append if _records(item.config) else None
    return request.for_case(case, sink)


class _Cases:
    """Runs beside the tests. It touches only those that are recorded or replayed."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._item: pytest.Item | None = None
        self._fixtures: set[str] = set()
        self._is_drawing = False
        self._left_seeded: RandomState | None = None
        """The state that a wide fixture seeded, which is meant for the tests that follow."""

    def _concerns(self, item: pytest.Item) -> bool:
        if (backend := backend_of(item)) is None:
            return False
        names = (backend, *options.choices(self._config).backends)
        return _records(self._config) or any(map(_is_replay, names))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        items = filter(self._concerns, session.items)
        self._fixtures = {name for item in items for name in getattr(item, "fixturenames", ())}

    @contextlib.contextmanager
    def _seeded(self, name: str) -> Iterator[None]:
        """What a test or a fixture draws must not depend on what ran before it. Its own seed still wins."""
        from numerics.model.program.state import seeded

        with seeded(zlib.crc32(f"{options.choices(self._config).seed} {name}".encode())):
            yield

    @contextlib.contextmanager
    def _drawing(self, item: pytest.Item, case: str) -> Iterator[None]:
        from numerics.runners.recording.random_inputs import RandomInputs
        from numerics.runners.recording.recorder import replayed

        try:
            draws = RandomInputs(
                case, replayed(_replays(self._config, backend_of(item))), _records(self._config)
            )
        except NumericsError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if self._is_drawing or not draws.has_work:
            yield
            return
        self._is_drawing = True
        try:
            with draws:
                yield
        finally:
            self._is_drawing = False
            draws.save(item.stash.setdefault(_PENDING, []).append)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self._item = item
        with self._seeded(_case(item.name, item)) if self._concerns(item) else contextlib.nullcontext():
            result = yield
        self._hand_on_seed()
        return result

    def _phase(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not self._concerns(item):
            return (yield)
        with self._drawing(item, _case(item.nodeid, item)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        return (yield from self._phase(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        return (yield from self._phase(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, Any]:
        """A wide fixture is built by whichever test comes first, so it has a seed of its own."""
        name = fixturedef.argname
        if fixturedef.scope == "function" or name not in self._fixtures or self._item is None:
            return (yield)
        import torch

        from numerics.model.program.state import RandomState

        with self._seeded(f"{name} {request.param_index}"), self._drawing(self._item, name):
            ours = torch.initial_seed()
            result = yield
            if torch.initial_seed() != ours:
                self._left_seeded = RandomState.now()
        if not self._concerns(self._item):
            self._hand_on_seed()
        return result

    def _hand_on_seed(self) -> None:
        if self._left_seeded:
            self._left_seeded.restore()
        self._left_seeded = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Entries travel on the report, since a worker may share no disk with the controller."""
        report = yield
        if pending := item.stash.get(_PENDING, None):
            sent = [
                [[name, base64.b64encode(data).decode()] for name, data in row.items()] for row in pending
            ]
            setattr(report, _SENT, sent)
            pending.clear()
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            vars(report).pop(_SENT, None)  # Pytest keeps every report to the end.


def _case(name: str, item: pytest.Item) -> str:
    return split_id(name, (str(backend_of(item)),))[0]


class _Writer:
    """Runs in the one process that reports."""

    def __init__(self, config: pytest.Config) -> None:
        from numerics.runners.recording.folder import Folder

        names = [options.anchored(name, config) for name in options.choices(config).backends]
        self._folder = Folder.checked(
            config.invocation_params.dir / config.getoption("numerics_record"), names
        )
        self._problem: str | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for entry in vars(report).pop(_SENT, ()):
            try:
                self._folder.save({name: base64.b64decode(data) for name, data in entry})
            except NumericsError as error:
                self._problem = str(error)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._problem:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._problem:
            terminalreporter.write_line(f"ERROR: the recording is not whole: {self._problem}", red=True)
        terminalreporter.write_line(self._folder.summary())
