"""`--numerics-portability` on other people's tests, which pass on GPUs: its flags, unknowns and cost.

Run: python benchmarks/portability.py LIBRARY CHECKOUT [--only PATH ...] [--sample N] [--keep FOLDER]

CHECKOUT is a clone of the library, and its requirements must be installed. The tests run twice, without the
option and with it, and this file is a plugin of both runs: it seeds each test, and skips those that download.
"""

import argparse
import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest


@dataclass(frozen=True)
class Library:
    paths: tuple[str, ...]
    source: str = "."
    sample: int | None = None
    """How many tests to draw. None takes all."""
    with_device: bool | None = None
    """Take only the tests that have a `device` parameter, or only those that have none."""
    environment: dict[str, str] = field(default_factory=dict)


LIBRARIES = {
    "kornia": Library(("tests",)),
    "kornia-sample": Library(("tests",), sample=1200),
    "diffusers": Library(("tests/schedulers",), "src", sample=560),
    "pytorch-metric-learning": Library(
        tuple(f"tests/{part}" for part in ("distances", "losses", "miners", "reducers", "regularizers")),
        "src",
        environment={"TEST_DEVICE": "cpu", "TEST_DTYPES": "float32,float64"},
    ),
    "torch_geometric": Library(("test",), with_device=True),
    "torch_geometric-utils": Library(("test/utils",), with_device=False),
}
_ROWS: dict[str, dict[str, Any]] = {}


def cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--library")
    parser.addoption("--rows")
    parser.addoption("--sample", type=int)


def pytest_configure() -> None:
    def offline(*args: Any, **kwargs: Any) -> None:
        pytest.skip("it needs the network")

    socket.getaddrinfo = socket.create_connection = offline


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    library = LIBRARIES[config.getoption("library")]
    if library.with_device is not None:
        items[:] = [each for each in items if ("device" in each.fixturenames) == library.with_device]
    sample = config.getoption("sample") or library.sample
    if sample and sample < len(items):
        drawn = set(random.Random(0).sample(sorted(each.nodeid for each in items), sample))
        items[:] = [each for each in items if each.nodeid in drawn]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    import numpy as np
    import torch

    for seed in (torch.default_generator.manual_seed, np.random.seed, random.seed):
        seed(zlib.crc32(item.nodeid.encode()))
    row = _ROWS[item.nodeid] = {"outcome": "passed"}
    start = cpu_seconds()
    try:
        return (yield)
    finally:
        row["seconds"] = cpu_seconds() - start


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not report.passed or hasattr(report, "wasxfail"):
        _ROWS[report.nodeid]["outcome"] = "failed" if report.failed else "skipped"


def pytest_sessionfinish(session: pytest.Session) -> None:
    Path(session.config.getoption("rows")).write_text(json.dumps(_ROWS))


def run(given: argparse.Namespace, name: str, *options: str) -> dict[str, Any]:
    """Each test's outcome and CPU seconds, and those of the whole process. A run that was kept is read."""
    library, kept = LIBRARIES[given.library], given.keep / f"{given.library}-{name}.json"
    if kept.exists():
        return json.loads(kept.read_text())
    rows = kept.with_suffix(".rows")
    folders = [given.checkout / library.source, Path(__file__).resolve().parent, os.getenv("PYTHONPATH")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))), "HF_HUB_OFFLINE": "1"}
    environment["PYTHONDONTWRITEBYTECODE"] = ""
    command = [sys.executable, "-m", "pytest", "-p", Path(__file__).stem, "-p", "no:cacheprovider"]
    command += [f"--library={given.library}", f"--rows={rows}", "--continue-on-collection-errors", *options]
    command += [f"--sample={given.sample}"] if given.sample else []
    start = cpu_seconds()
    with kept.with_suffix(".log").open("w") as log:
        subprocess.run(
            [*command, *(given.only or library.paths)],
            cwd=given.checkout,
            env=os.environ | environment | library.environment,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    if not rows.exists():
        sys.exit(f"pytest did not finish: see {log.name}")
    kept.write_text(json.dumps({"seconds": cpu_seconds() - start, "tests": json.loads(rows.read_text())}))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("checkout", type=lambda name: Path(name).resolve())
    parser.add_argument("--only", nargs="+", help="some of its test files")
    parser.add_argument("--sample", type=int, help="draw only so many tests")
    parser.add_argument(
        "--keep", type=lambda name: Path(name).resolve(), help="keep the runs here, and reuse those it has"
    )
    given = parser.parse_args()
    given.keep = given.keep or Path(tempfile.mkdtemp(prefix="portability-"))
    given.keep.mkdir(parents=True, exist_ok=True)
    report = given.keep / f"{given.library}-verdicts.json"
    run(given, "collected", "--collect-only")  # So that neither timed run compiles the sources.
    plain = run(given, "plain")
    asked = run(given, "asked", "--numerics-portability", f"--numerics-json={report}")
    passing = {name for name, row in plain["tests"].items() if row["outcome"] == "passed"}
    rows = [row for row in json.loads(report.read_text())["tests"] if row["id"] in passing]
    print(f"{given.library}: {len(passing)} of {len(plain['tests'])} tests pass without the option")
    for verdict, count in Counter(row["portability"] for row in rows).most_common():
        print(f"  {verdict:16} {count:5} {count / len(rows):7.2%}")
        causes = Counter(row["op"] or row["reason"] for row in rows if row["portability"] == verdict)
        for cause, times in causes.most_common(8) if verdict != "portable" else ():
            print(f"    {times:5} {cause}")
    changed = [
        name for name, row in asked["tests"].items() if (name in passing) != (row["outcome"] == "passed")
    ]
    print(f"  outcomes changed by the option: {len(changed)}", *changed[:8])
    inside = [sum(row["seconds"] for row in each["tests"].values()) for each in (plain, asked)]
    for what, (before, after) in {
        "whole run": (plain["seconds"], asked["seconds"]),
        "in tests": inside,
    }.items():
        print(f"  {what}: {before:.0f} CPU seconds, {after:.0f} with the option, {after / before:.2f} times")
    print(f"  the logs are in {given.keep}")


if __name__ == "__main__":
    main()
