"""`numerics shapes`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from numerics.cli import common
from numerics.cli.progress import working
from numerics.reporting.documents import write_document
from numerics.reporting.shapes import sweep_lines


@common.with_options(
    "dtype", "autocast", "device", "gradients", "policy", "per_op", "waive", "seed", "timeout"
)
def shapes(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="file.py:factory, package.module:factory or model.onnx.")
    ],
    backend: common.Backends = None,
    candidate: common.Candidate = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEYWORD=1,2,3",
            help="Values for a keyword of the factory, or for an open dimension of the file. Repeat it.",
        ),
    ] = None,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="Compile once for the range, and check every shape on that.")
    ] = False,
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep what is compiled there, and load it next time.")
    ] = None,
    json: common.Json = None,
    verbose: common.Verbose = False,
    **options: Any,
) -> None:
    """Check a model at several input shapes, and count the recompiles."""
    with working("importing torch") as progress:
        from numerics.comparison.request import Request
        from numerics.comparison.shapes.sweep import sweep
        from numerics.comparison.shapes.variants import combinations, load_variants
        from numerics.runners.sessions.cache import checked_cache

        choices = combinations(vary or [])
        request = Request.of(backend, progress, candidate=candidate, **options)
        request.single("shapes")
        request = request.with_runners(cache=cache and checked_cache(cache))
        with request.loading(target):
            variants = load_variants(target, choices, request.seed)
        found = sweep(variants, request, target, dynamic)
    common.show(sweep_lines(found))
    write_document(json, "shapes", found)
    raise typer.Exit(common.EXIT_STATUS[found.verdict])
