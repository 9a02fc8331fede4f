"""The arguments that follow `run:SCRIPT.py` on a command line."""

from typing import Annotated

import typer

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- ARGS]", help="For run:SCRIPT.py, the script's own.", show_default=False),
]
