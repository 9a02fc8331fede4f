"""The commands that run one check again, from the folder in which pytest was started."""

import os
import shlex
from urllib.parse import quote

import pytest

from numerics._support.files import package_data
from numerics.pytest_plugin import options
from numerics.pytest_plugin.cases import SuiteCase, is_callable


def replay(item: pytest.Item, backend: str, *more: str) -> str:
    """`--runxfail` shows a known or flagged failure in full."""
    config, inside = item.config, item.nodeid.partition("::")[2]
    if config.getoption("pyargs") and (module := getattr(item, "module", None)) and module.__package__:
        words = ["--pyargs", f"{module.__name__}::{inside}"]
    else:
        words = [f"{os.path.relpath(item.path, config.invocation_params.dir)}::{inside}"]
    words += ["-m", "pretrained"] if item.get_closest_marker("pretrained") else []
    words += [f"--numerics-backends={backend}"]
    words += [f"--numerics-policy={policy}"] if (policy := config.getoption("numerics_policy")) else []
    return shlex.join(["pytest", *words, "--runxfail", *more])


def diagnose(
    item: pytest.Item, backend: str, case: SuiteCase | None, autocast: bool = False, gradients: bool = False
) -> str:
    """A shipped case is a target of the command line. Any other is built by its test."""
    if case is None or not is_callable(item):
        return replay(item, backend, "--numerics-diagnose")
    package = "numerics.suites" if (package_data("suites").parent / "__init__.py").exists() else "suites"
    target = f"{package}.targets:" + quote(f"{case.name}-{case.dtype}", safe="/+").replace(".", "%2E")
    policy = options.choices(item.config).policy
    words = ["--backend", backend, "--autocast" if autocast else "--dtype", case.dtype]
    words += ["--gradients"] * gradients + (["--policy", policy] if policy != "default" else [])
    return shlex.join(["numerics", "diagnose", target, *words])
