"""The pytest plugin. It loads in every pytest run, so it imports nothing heavy until it is used."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from numerics.pytest_plugin import options, recording, transport, unmatched
from numerics.pytest_plugin.gateways import Gateways
from numerics.pytest_plugin.summary import Summary

if TYPE_CHECKING:
    from numerics.pytest_plugin.checker import CheckNumerics

_MARKERS = (
    "numerics_known_failure(reason, backend=None, dtype=None, stage='compare'): "
    "check_numerics is expected not to pass there.",
    "numerics_accept(reason): accept a portability or sensitivity flag on this test.",
    "numerics_case(name, dtype, op=None): a suite case: it tests the backend, not the model.",
    "numerics_core: a small suite case.",
    "numerics_sample: one of a few suite cases from every family, for a quick run on a compiled backend.",
    "pretrained: downloads a pretrained model from Hugging Face.",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if not hasattr(config, "workerinput"):
        options.check_options(config)
        config.pluginmanager.register(Summary(config), "numerics-summary")
        config.pluginmanager.register(Gateways(config), "numerics-gateways")
    config.pluginmanager.register(unmatched.Unmatched(config), unmatched.NAME)
    if options.questions(config):
        from numerics.pytest_plugin.portability.plugin import Portability

        with options.as_usage_error():
            config.pluginmanager.register(Portability(config), "numerics-portability")
    recording.register(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    given = {
        name.strip() for mark in metafunc.definition.iter_markers("parametrize") for name in _names(mark)
    }
    if "numerics_backend" in metafunc.fixturenames and "numerics_backend" not in given:
        names = options.choices(metafunc.config).backends
        metafunc.parametrize("numerics_backend", names, indirect=True)


def _names(mark: pytest.Mark) -> list[str]:
    names = mark.args[0] if mark.args else mark.kwargs["argnames"]
    return names.split(",") if isinstance(names, str) else list(names)


@pytest.fixture
def numerics_backend(request: pytest.FixtureRequest) -> str:
    """The name of each selected backend in turn."""
    return str(request.param)


@pytest.fixture
def check_numerics(request: pytest.FixtureRequest, numerics_backend: str) -> Iterator["CheckNumerics"]:
    """`check_numerics(model, args)` fails the test unless the backend passes. It runs once per backend."""
    from numerics.pytest_plugin.checker import CheckNumerics
    from numerics.pytest_plugin.machine_share import own_share

    with own_share(request.config):
        yield CheckNumerics(request.node, numerics_backend)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    transport.attach(item, report)
    return report
