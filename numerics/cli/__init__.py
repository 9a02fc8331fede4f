"""The `numerics` command. Each subcommand imports torch only when it runs, if it needs it."""

import sys
import traceback
from typing import Annotated

import typer

from numerics._errors import NumericsError, summarize
from numerics._logging import is_verbose
from numerics._version import __version__
from numerics.cli import backends, compare, diagnose, policy, probe
from numerics.cli.common import BAD_INPUT, EXIT_STATUS
from numerics.reporting.text import console, safe

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(compare.compare)
app.command()(diagnose.diagnose)
app.command()(probe.probe)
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


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="numerics")
    except Exception as error:
        if is_verbose():
            traceback.print_exc()
        expected = isinstance(error, NumericsError)
        message = (
            str(error)
            if expected
            else f"no verdict was reached: {summarize(error)}. Run with -v to see where."
        )
        console(stderr=True).print(safe("error: ", "bold red") + safe(message))
        # Python's own status for an uncaught exception is 1, which would read as a numerical failure.
        sys.exit(BAD_INPUT if expected else EXIT_STATUS["inconclusive"])
