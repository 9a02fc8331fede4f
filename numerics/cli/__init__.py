"""The `numerics` command. Each subcommand imports torch only when it runs, if it needs it."""

import contextlib
import io
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Annotated

import typer

from numerics._support.errors import NumericsError, summarize
from numerics._support.ledger import guarding_files, take_written
from numerics._support.logs import is_verbose
from numerics._support.memory import explaining_memory
from numerics._support.time_limits import OutOfTimeError
from numerics._version import __version__
from numerics.cli import backends, compare, coverage, diagnose, diff, lint, policy, probe, shapes
from numerics.cli.common import BAD_INPUT, EXIT_STATUS
from numerics.reporting.text import console, safe

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(compare.compare)
app.command()(diagnose.diagnose)
app.command()(diff.diff)
app.command()(lint.lint)
app.command()(probe.probe)
app.command()(coverage.coverage)
app.command()(shapes.shapes)
app.add_typer(policy.app, name="policy")
app.command()(backends.backends)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"torch-numerics {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Check a compiled PyTorch model against float64, under a precision policy.

    Exit status: 0 pass, 1 numerical failure, 2 bad input, 3 inconclusive.
    """


@contextlib.contextmanager
def _ending_in_order() -> Iterator[None]:
    """SIGTERM, with which CI cancels a job, unwinds as Ctrl-C does, so that scratch files are removed."""

    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _naming_outputs() -> Iterator[None]:
    """However the command ends, name the files that it wrote and has not named itself."""
    try:
        yield
    finally:
        if written := take_written():
            console().print(safe(f"wrote {', '.join(written)}"))


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _ending_in_order(), explaining_memory(), guarding_files(), _naming_outputs():
            app(arguments, prog_name="numerics")
    except Exception as error:
        if is_verbose():
            traceback.print_exc()
        expected = isinstance(error, NumericsError)
        unexpected = f"no verdict was reached: {summarize(error)}. Run with -v to see where."
        message = str(error) if expected else unexpected
        console(stderr=True).print(safe("error: ", "bold red") + safe(message))
        # Python's own status for an uncaught exception is 1, which would read as a numerical failure.
        is_bad_input = expected and not isinstance(error, OutOfTimeError)
        sys.exit(BAD_INPUT if is_bad_input else EXIT_STATUS["inconclusive"])
