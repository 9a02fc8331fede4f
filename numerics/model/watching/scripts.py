"""`run:SCRIPT.py ARGS`: an unchanged program, run in this process while it is watched."""

import contextlib
import os
import runpy
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from numerics._support.errors import TargetError, summarize
from numerics._support.ledger import note_read
from numerics.model.program.state import default_dtype, restoring_flags
from numerics.model.watching.components import WatchedProgram
from numerics.model.watching.watch import watch


def run_script(command: str) -> WatchedProgram:
    """Where the script stops with an error, the calls so far are kept, and cannot pass."""
    try:
        words = [command] if os.path.isfile(command) else shlex.split(command)
    except ValueError as error:
        raise TargetError(f"run:{command} cannot be read: {error}. Quote it as for a shell.") from None
    if not words or not os.path.isfile(words[0]):
        problem = f"there is no file {words[0]}" if words else "run: names no script"
        raise TargetError(f"{problem}. Write the target as 'run:SCRIPT.py ARGS'.")
    note_read(*filter(os.path.isfile, words))
    try:
        with _as_main(words), watch() as program:
            runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")
    except (Exception, SystemExit) as error:
        if program.gaps.get("exit") and not program.components:
            raise TargetError(
                f"{words[0]} stopped with {summarize(error)} before it called a module. "
                f"Make `python {command}` work first."
            ) from error
    return program


@contextlib.contextmanager
def _as_main(words: list[str]) -> Iterator[None]:
    """Give the script what `python` would, and put back what it may change. It prints to stderr."""
    arguments, folder, device = sys.argv, str(Path(words[0]).resolve().parent), torch.get_default_device()
    sys.argv = list(words)
    sys.path.insert(0, folder)
    try:
        with (
            contextlib.chdir(os.getcwd()),
            contextlib.redirect_stdout(sys.stderr),
            default_dtype(torch.get_default_dtype()),
            restoring_flags(),
            torch.enable_grad(),
        ):
            yield
    finally:
        sys.argv = arguments
        sys.path.remove(folder)
        sys.path.append(folder)  # A worker imports the script's own modules from there.
        if torch.get_default_device() != device:
            torch.set_default_device(None if device.type == "cpu" else device)
