"""The time that the suites take on each backend, from cold, on two workers.

Run: python benchmarks/suite_times.py [--every N] [--workers N] [--keep DIR] [BACKEND ...]

`--every 10` runs each tenth test, and `--keep` saves each backend's JSON. The CPU time includes the backends'
processes and their compilers, and is the figure to trust on a shared machine. It needs Linux.
"""

import argparse
import contextlib
import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
BACKENDS = ("cpu", "openvino", "onnxruntime", "mlir", "inductor")
ADOPT_ORPHANS = 36
"""PR_SET_CHILD_SUBREAPER: a process that outlives its parent is still counted."""


def cpu_seconds() -> float:
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def timed(backend: str, every: int, workers: int, keep: Path | None) -> tuple[list[dict], float, float, int]:
    """The results, the wall time, the CPU time and pytest's status."""
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--numerics-backends={backend}",
    ]
    tests = ["suites"]
    if every > 1:
        listed = subprocess.check_output([*pytest, "--collect-only", *tests], cwd=ROOT, text=True)
        tests = [line for line in listed.splitlines() if "::" in line][::every]
    with tempfile.TemporaryDirectory() as folder:
        report = (keep or Path(folder)).resolve() / f"{backend}.json"
        # Inductor keeps its precompiled header in the temporary folder, whatever its cache is.
        cold = os.environ | {"TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": str(Path(folder) / "inductor")}
        command = [*pytest, f"-n{workers}", f"--numerics-json={report}", *tests]
        start, used = time.perf_counter(), cpu_seconds()
        status = subprocess.run(command, cwd=ROOT, env=cold, stdout=subprocess.DEVNULL).returncode
        wall = time.perf_counter() - start
        results = json.loads(report.read_text())["results"] if report.exists() else []
        return results, wall, cpu_seconds() - used, status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=BACKENDS)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(ADOPT_ORPHANS, 1, 0, 0, 0)
    first = None
    for backend in options.backends:
        results, wall, used, status = timed(backend, options.every, options.workers, options.keep)
        first = first or used
        verdicts = ", ".join(
            f"{n} {word}" for word, n in sorted(Counter(r["verdict"] for r in results).items())
        )
        print(
            f"{backend:12} {len(results):5} results  {wall:6.0f} s wall  {used:6.0f} s CPU  "
            f"{used / first:4.1f}x {options.backends[0]}  status {status}  {verdicts}",
            flush=True,
        )


if __name__ == "__main__":
    main()
