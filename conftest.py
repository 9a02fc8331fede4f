import os
import re
import runpy
import sys
from pathlib import Path

import pytest

# Named here too, so that a checkout that is not installed still has the plugin.
pytest_plugins = ["numerics.pytest_plugin", "pytester"]

SLOW = re.compile(r"python|pytest|numerics|\+\+")
STARTUP = Path(__file__).parent / "tests" / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(STARTUP))))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip each test as it starts Python or a compiler")


def pytest_configure(config):
    def skip_at_a_process(event, arguments):
        is_slow = event == "os.fork" or (event == "subprocess.Popen" and SLOW.search(str(arguments[1])))
        if is_slow and "PYTEST_CURRENT_TEST" in os.environ:
            pytest.skip("it starts a process")

    if config.getoption("quick"):
        sys.addaudithook(skip_at_a_process)


def pytest_collection_modifyitems(items):
    """A core case that could only be traced would never reach a backend that needs an export."""
    for item in (each for each in items if each.get_closest_marker("numerics_core")):
        from tests.suites.exported import is_exported

        case, dtype = item.callspec.params["case"], item.callspec.params["dtype"]
        if is_exported(case) and dtype == case.dtypes[0]:
            item.add_marker(pytest.mark.filterwarnings("error:torch.export rejects"))
