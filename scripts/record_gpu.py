"""Record the probes and the core suite cases on this machine's GPU, into one archive for `replay:`.

It also runs the tests marked `gpu`, and the computations whose GPU results people have printed.
It runs from a checkout, under any Python that has the dependencies, and uses no network.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests"
STARTED = time.monotonic()
ARCHIVE_LIMIT = 16 << 20
STOPPING_SECONDS, PACKING_SECONDS = 20, 20
EAGER = ("cpu", "cuda")
"""These take every core case. A backend that compiles has time for only a sample."""
FAILED, BAD_INPUT, INCONCLUSIVE = 1, 2, 3
PYTEST = ["pytest", "-p", "numerics.pytest_plugin", "-p", "no:cacheprovider", "-q"]
REPORT_OPTIONS = {
    "probes": "--json",
    "printed": "--json",
    "results": "--numerics-json",
    "tests": "--junitxml",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", help="cuda, and tensorrt if present, by default")
    parser.add_argument("--output", type=Path, default=Path("gpu-recording.zip"), help="%(default)s")
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit on the whole run: %(default)s")
    parser.add_argument("--op", help="the ops to probe, with commas; all by default")
    parser.add_argument("--dtype", help="the dtypes to probe, with commas")
    parser.add_argument("-k", help="selects among the core cases, as it does for pytest")
    parser.add_argument("files", nargs="*", help="files of the suites; all by default")
    return parser.parse_args()


def missing_packages() -> list[str]:
    missing = []
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        name = re.split(r"[^\w.-]", requirement)[0]
        try:
            importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            missing.append(name)
    return missing


def generation() -> str | None:
    """Of this machine's GPU, by the simulation's name for it."""
    import torch

    if not torch.cuda.is_available():
        return None
    capability = torch.cuda.get_device_capability()
    firsts = {(10, 0): "b200", (9, 0): "h100", (8, 9): "l40s", (8, 0): "a100", (0, 0): "v100"}
    return next(name for first, name in firsts.items() if capability >= first)


class Job:
    """A command that writes a JSON document with `rows` under a key, or JUnit XML for `tests`."""

    def __init__(self, title: str, key: str, command: list[str], folder: Path) -> None:
        self.title, self._key = title, key
        stem = re.sub(r"\W+", "-", title)[-60:]
        self._report = folder / "reports" / f"{stem}.{'xml' if key == 'tests' else 'json'}"
        self._log = folder / f"{stem}.log"
        paths = [
            str(ROOT),
            *map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))),
        ]
        settings = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *command, f"{REPORT_OPTIONS[key]}={self._report}"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | settings,
                start_new_session=True,
                # A job in the background inherits a SIGINT that is ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.was_stopped = False

    def wait(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))

    def interrupt(self) -> None:
        """Pytest then reports what it has done so far."""
        if self._process.poll() is None:
            self.was_stopped = True
            self._process.send_signal(signal.SIGINT)

    def end(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def rows(self) -> list[dict[str, Any]]:
        if not self._report.exists():
            return []
        if self._key == "tests":
            return list(map(_test_row, ElementTree.parse(self._report).iter("testcase")))
        return json.loads(self._report.read_text())[self._key]

    def problem(self) -> str | None:
        if self.was_stopped:
            return f"the {self.title} ran out of time. What was done by then is kept"
        # Failures are findings here, but pytest's other statuses say that it broke off.
        if self.rows() and (self._key == "probes" or self._process.returncode in (0, 1)):
            return None
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-12:])
        return f"the {self.title} ended with status {self._process.returncode}:\n{tail}"


def _test_row(case: ElementTree.Element) -> dict[str, Any]:
    notes = [each for each in case if each.tag in ("failure", "error")] or case.findall("skipped")
    return {
        "test": ".".join(filter(None, (case.get("classname"), case.get("name")))),
        "outcome": "passed" if not notes else "skipped" if notes[0].tag == "skipped" else "failed",
        "reason": notes[0].get("message", "").partition("\n")[0] if notes else "",
    }


def start_tests(tests: Path, folder: Path) -> Job:
    """Only files that use the mark are collected, since others import packages that may be missing."""
    files = [
        str(each) for each in sorted(tests.rglob("test_*.py")) if re.search(r"mark\.gpu", each.read_text())
    ]
    command = [*PYTEST, *files, "-m", "gpu", "--continue-on-collection-errors", "--tb=short"]
    return Job("tests marked gpu", "tests", command, folder)


def start_printed(gpu: str | None, folder: Path) -> Job:
    device = ["--device=cuda", f"--gpu={gpu}"] if gpu else ["--device=cpu"]
    return Job("printed results", "printed", ["benchmarks.printed", *device], folder)


def start(backend: str, like: str, given: argparse.Namespace, workers: int, folder: Path) -> tuple[Job, Job]:
    """The probes and the cases that the backend `like` takes. Only that backend itself is recorded."""
    probe = ["numerics", "probe", f"--backend={backend}"]
    probe += [f"--{key}={value}" for key in ("op", "dtype") if (value := getattr(given, key))]
    cases = [*PYTEST, *(given.files or [str(ROOT / "suites")]), f"--numerics-backends={backend}", "--tb=no"]
    cases += ["-m", "numerics_core" if like in EAGER or given.k else "numerics_sample"]
    cases += ["-k", given.k] if given.k else []
    cases += [f"-n{workers}"] * (workers > 1)
    if backend == like:
        probe.append(f"--record={folder}")
        cases.append(f"--numerics-record={folder}")
    return (
        Job(f"probes on {backend}", "probes", probe, folder),
        Job(f"cases on {backend}", "results", cases, folder),
    )


def finish(jobs: list[Job], deadline: float) -> None:
    for job in jobs:
        job.wait(deadline - STOPPING_SECONDS)
    for job in jobs:
        job.interrupt()
    for job in jobs:
        job.wait(deadline)


def usable_backends(named: list[str] | None) -> list[str] | None:
    """None if one that is needed cannot run."""
    from numerics.runners.backends.registry import find_backends

    usable = []
    for backend in find_backends(named or ["cuda", "tensorrt"]):
        if (reason := backend.unavailable()) is None:
            usable.append(backend.label)
        elif named or not usable:
            print(f"{backend.label} cannot run here: {reason}", file=sys.stderr)
            return None
        else:
            print(f"{backend.label} is left out: {reason}")
    return usable


def record(given: argparse.Namespace) -> int:
    from numerics._support.files import check_writable
    from scripts import predictions
    from scripts.archive import write_archive

    check_writable(given.output)
    if not (backends := usable_backends(given.backend)):
        return INCONCLUSIVE
    gpu = generation()
    simulation = f"sim:pytorch-cuda@{gpu}" if gpu else "sim:pytorch-cuda"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores // (len(backends) + 1), 8)  # Each has a CUDA context of its own.
    print(f"recording {', '.join(backends)}, for {given.minutes:g} minutes at most", flush=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        folder, jobs = Path(scratch), {}
        (folder / "reports").mkdir()
        for backend, like in (*zip(backends, backends, strict=True), (simulation, backends[0])):
            jobs[backend] = start(backend, like, given, workers, folder)
            for job in jobs[backend]:
                running.callback(job.end)
        printed, tests = start_printed(gpu, folder), start_tests(TESTS, folder)
        running.callback(printed.end)
        running.callback(tests.end)
        every = [*(job for pair in jobs.values() for job in pair), printed, tests]
        finish(every, STARTED + 60 * given.minutes - PACKING_SECONDS)
        running.close()
        problems = list(filter(None, (job.problem() for job in every)))
        for problem in problems:
            print(f"warning: {problem}", file=sys.stderr)
        if not any(folder.glob("runs/*.json")):
            print("nothing was recorded, so no archive was written", file=sys.stderr)
            return INCONCLUSIVE
        if left_out := write_archive(folder, given.output, ARCHIVE_LIMIT):
            problems.append(f"the {left_out} largest runs are left out, to fit {ARCHIVE_LIMIT >> 20} MiB")
            print(f"warning: {problems[-1]}", file=sys.stderr)
        for backend in backends:
            probes, cases = (job.rows() for job in jobs[backend])
            verdicts = [row["verdict"] for row in cases]
            tally = ", ".join(f"{verdicts.count(each):,} {each}" for each in ("pass", "fail", "inconclusive"))
            print(f"{backend}: {len(probes)} probes, and {len(cases):,} cases ({tally})")
        real, simulated = ([job.rows() for job in jobs[each]] for each in (backends[0], simulation))
        lines = predictions.verdict_lines(real[1], simulated[1], simulation)
        lines += predictions.probe_lines(real[0], simulated[0], simulation)
        lines += predictions.printed_lines(printed.rows(), simulation) if printed.rows() else []
        lines += ["", *predictions.gpu_test_lines(tests.rows())]
        failed = any(row["outcome"] == "failed" for row in tests.rows())
    print(f"\nagainst {backends[0]}:", *lines, sep="\n")
    size, seconds = given.output.stat().st_size / 2**20, time.monotonic() - STARTED
    print(f"\nwrote {given.output}, {size:.2f} MiB, in {seconds:.0f} s. Use it as replay:{given.output}")
    return FAILED if failed else INCONCLUSIVE if problems else 0


def main() -> int:
    given = parse_arguments()
    if missing := missing_packages():
        print(
            f"error: {sys.executable} lacks {', '.join(missing)}. Install them, or put a folder that holds "
            "them on PYTHONPATH, as docs/simulation.md shows.",
            file=sys.stderr,
        )
        return BAD_INPUT
    sys.path.insert(0, str(ROOT))
    from numerics import NumericsError

    try:
        return record(given)
    except NumericsError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT


if __name__ == "__main__":
    sys.exit(main())
