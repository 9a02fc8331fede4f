"""Whether TensorRT can work here. Only a constructed `Builder` shows that it can."""

import functools
import json
import subprocess
import sys

OLDEST = 10
_SECONDS = 120
_PROBE = f"""\
import json, sys
sys.path[:] = json.loads(sys.argv[1])
try:
    import tensorrt as trt
    if int(trt.__version__.split(".")[0]) < {OLDEST}:
        sys.exit(f"version {{trt.__version__}} is installed, and {OLDEST} or later is needed")
    logger = trt.Logger(trt.Logger.ERROR)
    trt.Builder(logger)
except Exception as error:
    sys.exit(f"{{type(error).__name__}}: {{error}}")
"""


@functools.cache
def startup_problem() -> str | None:
    """Found in a process of its own, since a broken installation may crash the one that imports it."""
    command = [sys.executable, "-P", "-c", _PROBE, json.dumps(list(map(str, sys.path)))]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"TensorRT did not start within {_SECONDS} s; check the GPU's driver"
    if done.returncode == 0:
        return None
    said = " ".join(done.stdout.decode(errors="replace").split())[-400:] or f"status {done.returncode}"
    return f"TensorRT does not start ({said}); check its libraries and the GPU's driver"
