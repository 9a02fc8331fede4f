"""What a whole Python process costs, with the workers that it starts."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Cost(NamedTuple):
    seconds: float
    """Of CPU time, on one thread."""
    peak: float
    """The largest resident size of any one process, in GiB."""
    status: int


def cost_of(*arguments: str | Path) -> Cost:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **quiet) as process:
        _, status, used = os.wait4(process.pid, 0)
    return Cost(used.ru_utime + used.ru_stime, used.ru_maxrss / 2**20, os.waitstatus_to_exitcode(status))
