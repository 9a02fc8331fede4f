"""The plugin's command-line options, over the defaults in `[tool.numerics]`."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from numerics._support.errors import NumericsError
from numerics._support.ledger import guarding_files
from numerics._support.output_kinds import MARKDOWN, PAGE, REPORT
from numerics._support.outputs import claim

REPORTS = {"json": REPORT, "html": PAGE, "markdown": MARKDOWN}
"""The kind of file that each `--numerics-NAME` writes."""
_UNLESS_NAMED = ("cpu", "cuda")


@dataclass(frozen=True)
class Choices:
    """The backends, policy, dtype, seed and timeout of a test run."""

    backends: tuple[str, ...]
    named: bool
    """Whether the user chose the backends, so that a missing one is an error and not a skip."""
    policy: str
    dtype: str | None
    seed: int
    timeout: float


_CHOICES = pytest.StashKey[Choices]()
_KNOWN = pytest.StashKey[dict[str, Any]]()
_CACHE = pytest.StashKey[Path]()
KNOWN_FILES = "numerics_known_files"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("numerics", "numerical checks (torch-numerics)")
    group.addoption(
        "--numerics-backends", metavar="A,B", help="backends to check on; by default cpu, and cuda if present"
    )
    group.addoption("--numerics-policy", metavar="P", help="a shipped policy or a TOML file")
    group.addoption("--numerics-json", metavar="FILE", help="write the results as JSON")
    group.addoption("--numerics-html", metavar="FILE", help="write the results as one offline page")
    group.addoption("--numerics-markdown", metavar="FILE", help="write a summary for a reviewer")
    group.addoption("--numerics-record", metavar="DIR", help="store the backends' outputs, for replay:DIR")
    group.addoption("--numerics-cache", metavar="DIR", help="keep what the backends compile, for later runs")
    group.addoption(
        "--numerics-known-failures",
        metavar="PATH",
        action="append",
        default=[],
        help="a TOML file of known failures, or a folder of them; may be repeated",
    )
    for flag, text in (
        ("diagnose", "name the op behind each failure of check_numerics, and its cause"),
        ("portability", "flag tests whose outcome would differ between the CPU and CUDA"),
        ("sensitivity", "flag tests that still pass when their accumulators are narrowed"),
        ("strict", "make those flags failures"),
        ("strict-choices", "as --numerics-strict, and fail the tests that may differ too"),
    ):
        group.addoption(f"--numerics-{flag}", action="store_true", help=text)
    group.addoption(
        "--numerics-gpu", metavar="GPU", help="the generation to simulate, such as a100; h100 by default"
    )


def questions(config: pytest.Config) -> list[str]:
    """What is to be found out about each test. `--numerics-strict` alone asks about portability."""
    asked = [value for value in ("portability", "sensitivity") if config.getoption(f"numerics_{value}")]
    return asked or (["portability"] if is_strict(config) else [])


def is_strict(config: pytest.Config) -> bool:
    return bool(config.getoption("numerics_strict") or config.getoption("numerics_strict_choices"))


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except NumericsError as error:
        raise pytest.UsageError(str(error)) from None


def choices(config: pytest.Config) -> Choices:
    if _CHOICES not in config.stash:
        from numerics._support.settings import load_settings, split_names

        with as_usage_error():
            settings = load_settings(config.rootpath)
        given = split_names(config.getoption("numerics_backends") or "")
        listed = given or list(settings.backends)
        if any(name.lower().startswith("replay:") for name in listed):
            from numerics.runners.recording.reader import spelled_out

            with as_usage_error():
                listed = spelled_out(listed, lambda name: anchored(name, config))
        named = tuple(dict.fromkeys(listed))
        policy = config.getoption("numerics_policy") or settings.policy
        config.stash[_CHOICES] = Choices(
            named or _UNLESS_NAMED, bool(named), policy, settings.dtype, settings.seed, settings.timeout
        )
    return config.stash[_CHOICES]


def anchored(name: str, config: pytest.Config) -> str:
    """A backend or a policy as named from where pytest was started, since a test may change folders."""
    from numerics._support.settings import anchor

    return anchor(name, config.invocation_params.dir)


def output_path(config: pytest.Config, option: str) -> Path | None:
    given = config.getoption(option)
    return config.invocation_params.dir / given if given else None


def is_used(config: pytest.Config) -> bool:
    return any(value for name, value in vars(config.option).items() if name.startswith("numerics_"))


def known_files(config: pytest.Config) -> dict[str, Any]:
    """The user's files of known failures, by name. Workers are sent them, and so need no copy."""
    if hasattr(config, "workerinput"):
        return dict(json.loads(config.workerinput.get(KNOWN_FILES, "{}")))
    if _KNOWN not in config.stash:
        folder, found = config.invocation_params.dir, {}
        for given in config.getoption("numerics_known_failures"):
            from numerics.pytest_plugin.known_files import files_at, read_known

            for path in files_at(folder / given):
                name = path.relative_to(folder) if path.is_relative_to(folder) else path
                found[str(name)] = read_known(path).model_dump(mode="json", by_alias=True)
        config.stash[_KNOWN] = found
    return config.stash[_KNOWN]


def cache_folder(config: pytest.Config) -> Path | None:
    """Each machine has its own."""
    if (folder := output_path(config, "numerics_cache")) and _CACHE not in config.stash:
        from numerics.runners.sessions.cache import checked_cache

        config.stash[_CACHE] = checked_cache(folder)
    return config.stash.get(_CACHE, None)


def check_options(config: pytest.Config) -> None:
    """Refuse a wrong option once, before any test runs."""
    with as_usage_error(), guarding_files():
        for name, kind in REPORTS.items():
            if path := output_path(config, f"numerics_{name}"):
                claim(path, kind)
                if path.suffix == ".py" or path == config.inipath:  # Pytest reads these even if empty.
                    raise NumericsError(f"{path} is a file for pytest to read. Write to another file.")
        known_files(config)
        if config.getoption("numerics_policy"):
            from numerics.policy.load import load_policy

            load_policy(choices(config).policy)
        if (given := config.getoption("numerics_backends")) is not None:
            _check_backends(choices(config).backends if given.strip(", ") else ())
        cache_folder(config)


def _check_backends(names: tuple[str, ...]) -> None:
    """The registry imports torch, and xdist's workers would wait for that."""
    from numerics.policy.catalog.backends import BUILT_IN

    if not names or not set(names) <= set(BUILT_IN):
        from numerics.runners.backends.registry import find_backends

        find_backends(names)
