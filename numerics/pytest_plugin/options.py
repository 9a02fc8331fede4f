"""The plugin's command-line options, over the defaults in `[tool.numerics]`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from numerics._errors import NumericsError
from numerics._files import check_writable

_UNLESS_NAMED = ("cpu", "cuda")


@dataclass(frozen=True)
class Choices:
    backends: tuple[str, ...]
    named: bool
    """Whether the user chose the backends, so that a missing one is an error and not a skip."""
    policy: str
    dtype: str | None
    seed: int
    timeout: float


_CHOICES = pytest.StashKey[Choices]()


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("numerics", "numerical checks (torch-numerics)")
    group.addoption(
        "--numerics-backends", metavar="A,B", help="backends to check on; by default cpu, and cuda if present"
    )
    group.addoption("--numerics-policy", metavar="P", help="a shipped policy or a TOML file")
    group.addoption("--numerics-json", metavar="FILE", help="write the results as JSON")
    for flag, text in (
        ("portability", "flag tests whose outcome would differ between the CPU and CUDA"),
        ("sensitivity", "flag tests that still pass when their accumulators are narrowed"),
        ("strict", "make those flags failures"),
    ):
        group.addoption(f"--numerics-{flag}", action="store_true", help=text)
    group.addoption(
        "--numerics-gpu", metavar="GPU", help="the generation to simulate, such as a100; h100 by default"
    )


def questions(config: pytest.Config) -> list[str]:
    """What is to be found out about each test. `--numerics-strict` alone asks about portability."""
    asked = [each for each in ("portability", "sensitivity") if config.getoption(f"numerics_{each}")]
    return asked or ["portability"] * config.getoption("numerics_strict")


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except NumericsError as error:
        raise pytest.UsageError(str(error)) from None


def choices(config: pytest.Config) -> Choices:
    if _CHOICES not in config.stash:
        from numerics._settings import load_settings, split_names

        with as_usage_error():
            settings = load_settings(config.rootpath)
        given = split_names(config.getoption("numerics_backends") or "")
        named = tuple(dict.fromkeys(given or settings.backends))
        policy = config.getoption("numerics_policy") or settings.policy
        config.stash[_CHOICES] = Choices(
            named or _UNLESS_NAMED, bool(named), policy, settings.dtype, settings.seed, settings.timeout
        )
    return config.stash[_CHOICES]


def output_path(config: pytest.Config, option: str) -> Path | None:
    given = config.getoption(option)
    return config.invocation_params.dir / given if given else None


def check_options(config: pytest.Config) -> None:
    """Refuse a wrong option once, before any test runs."""
    with as_usage_error():
        if path := output_path(config, "numerics_json"):
            check_writable(path)
        if config.getoption("numerics_policy"):
            from numerics.policy.loading import load_policy

            load_policy(choices(config).policy)
        if config.getoption("numerics_backends") is not None:
            from numerics.backends.registry import find_backends

            find_backends(config.getoption("numerics_backends"))
