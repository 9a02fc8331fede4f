"""The options and habits that commands share."""

import contextlib
import gc
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.text import Text

from numerics._support.logs import LOG
from numerics._support.output_kinds import MARKDOWN, REPORT, Kind
from numerics._support.outputs import claim
from numerics.reporting.annotations import Place, result_annotations
from numerics.reporting.documents import document, write_document
from numerics.reporting.markdown import report_markdown
from numerics.reporting.publishing import is_on_github, publish
from numerics.reporting.text import console

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
BAD_INPUT, INTERRUPTED = 2, 130
_YOUNG_OBJECTS = 20_000
"""Python's 700 has each graph that a trial builds scanned dozens of times."""


def output(kind: Kind) -> Callable[[Path | None], Path | None]:
    """The callback of an option that names a file of this kind to write."""

    def claimed(path: Path | None) -> Path | None:
        if path is not None:
            claim(path, kind)
        return path

    return claimed


def _set_verbose(verbose: bool) -> bool:
    LOG.setLevel(logging.DEBUG if verbose else logging.NOTSET)
    return verbose


Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="file.py:factory, package.module:factory, model.pt2, model.onnx, hf:NAME or run:SCRIPT.py.",
    ),
]
Backends = Annotated[
    list[str] | None,
    typer.Option("--backend", "-b", metavar="B", help="Repeat it for several. See `numerics backends`."),
]
Backend = Annotated[str | None, typer.Option("--backend", "-b", metavar="B", help="See `numerics backends`.")]
Dtype = Annotated[
    str | None,
    typer.Option(
        metavar="D",
        help="Cast the model and its floating inputs first, or declare a candidate's format, such as int8.",
    ),
]
Autocast = Annotated[
    str | None, typer.Option(metavar="D", help="Call the model under autocast: float16 or bfloat16.")
]
Device = Annotated[
    str | None,
    typer.Option(metavar="cuda", help="Run torch.compile, your own backend or a builder on the GPU."),
]
Gradients = Annotated[
    bool, typer.Option("--gradients", help="Also judge the gradient of each parameter and floating input.")
]
PolicyName = Annotated[
    str | None, typer.Option("--policy", metavar="P", help="A shipped policy or a TOML file.")
]
Inputs = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Inputs from .npz, .npy, .safetensors or .pt.")
]
_CANDIDATE = "What ships: file.py:fn, F.onnx, F.pt2, F.xml, F.engine, hf:NAME, saved outputs or cmd:COMMAND."
Candidates = Annotated[list[str] | None, typer.Option("--candidate", "-c", metavar="C", help=_CANDIDATE)]
Candidate = Annotated[str | None, typer.Option("--candidate", "-c", metavar="C", help=_CANDIDATE)]
Samples = Annotated[
    str | None,
    typer.Option(metavar="S", help="Calls in order: a folder of input files, file.py:fn, JSON or text."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="'NAME>=VALUE'", help="top1, kl, tokens, spectral or file.py:fn."),
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Seeds the factory. 0 by default.")]
Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="For each stage. 600 by default.")]
Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", callback=output(REPORT), help="Also write JSON.")
]
Markdown = Annotated[
    Path | None,
    typer.Option(metavar="FILE", callback=output(MARKDOWN), help="Also write a summary for a reviewer."),
]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", "-v", callback=_set_verbose, is_eager=True, help="Show logs and tracebacks."),
]


PerOp = Annotated[
    bool, typer.Option("--per-op", help="Also judge each op on the backend's own inputs to it.")
]
Waive = Annotated[
    list[str] | None, typer.Option(metavar="ITEM", help="Accept one unchecked claim, as the report names it.")
]
Explore = Annotated[
    int | None, typer.Option(metavar="N", help="Then make up to N further calls that try to break it.")
]
Ranges = Annotated[
    list[str] | None,
    typer.Option("--range", metavar="'NAME=LOW:HIGH'", help="As x=0:255 or x.shape[1]=1:4096. Repeat it."),
]
Found = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write each smallest failing call, for --samples DIR.")
]
Modules = Annotated[
    list[str] | None,
    typer.Option("--module", metavar="NAME", help="Of a program or a pipeline, judge only this. Repeat it."),
]
Tokens = Annotated[
    int | None,
    typer.Option(metavar="N", help="Decoding steps to judge. 16 by default, and 0 for one forward pass."),
]
_SHARED: dict[str, tuple[Any, Any]] = {
    "samples": (Samples, None),
    "metrics": (Metrics, None),
    "dtype": (Dtype, None),
    "autocast": (Autocast, None),
    "device": (Device, None),
    "gradients": (Gradients, False),
    "policy": (PolicyName, None),
    "per_op": (PerOp, False),
    "waive": (Waive, None),
    "explore": (Explore, None),
    "ranges": (Ranges, None),
    "found": (Found, None),
    "modules": (Modules, None),
    "tokens": (Tokens, None),
    "seed": (Seed, None),
    "timeout": (Timeout, None),
}
"""The flag and the default of each of a request's options."""
Command = TypeVar("Command", bound=Callable[..., None])


def with_options(*names: str) -> Callable[[Command], Command]:
    """Give a command the flags of these shared options, or of all. It gets their values as `**options`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for name, (annotation, default) in _SHARED.items()
            if name in (names or _SHARED)
        ]
        command.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
        return command

    return decorate


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keep the collector off what is imported here. Scanning torch costs a quarter of a short run."""
    if gc.get_freeze_count():
        yield
        return
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # Page faults are half of a large op's time.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        gc.enable()


def report(
    kind: str, content: Any, json: Path | None, markdown: Path | None, origin: Place | None, steps: list[Text]
) -> None:
    """Write the files of a comparison or a diagnosis. `origin` is where its model is made."""
    write_document(json, kind, content)
    if markdown or is_on_github() or "GITHUB_STEP_SUMMARY" in os.environ:
        whole = document(kind, content)
        publish(report_markdown(whole, [line.plain for line in steps if line]), markdown)
        for line in result_annotations(whole, origin) if is_on_github() else ():
            print(line)


def show(lines: Iterable[Text]) -> None:
    output = console()
    for line in lines:
        output.print(line)
