"""`numerics coverage`"""

from typing import Any

import typer

from numerics._support.errors import NumericsError
from numerics.cli import common
from numerics.cli.progress import working
from numerics.cli.scripts import Arguments
from numerics.reporting.coverage import coverage_lines
from numerics.reporting.documents import write_document


@common.with_options("samples", "dtype", "device", "policy", "modules", "seed", "timeout")
def coverage(
    target: common.Target,
    arguments: Arguments = None,
    backend: common.Backends = None,
    inputs: common.Inputs = None,
    json: common.Json = None,
    verbose: common.Verbose = False,
    **options: Any,
) -> None:
    """List the ops that a backend cannot compile, and the segments that they cut a model into."""
    with working("importing torch") as progress:
        from numerics.comparison.coverage.components import program_coverage
        from numerics.comparison.coverage.ranking import run_coverage
        from numerics.comparison.request import Request
        from numerics.comparison.targets import load_target, refuse_modules, with_arguments
        from numerics.model.target import Target

        target = with_arguments(target, arguments)
        request = Request.of(backend, progress, **options)
        request.single("coverage")
        with request.loading(target):
            call = load_target(target, request.seed, inputs)
        if isinstance(call, Target):
            refuse_modules(request.modules, target)
            found = run_coverage(call, request, target)
        elif request.samples is not None:
            raise NumericsError(f"{target} makes its own calls. Leave out --samples.")
        else:
            found = program_coverage(call, request, target)
    common.show(coverage_lines(found))
    write_document(json, "coverage", found)
    raise typer.Exit(common.EXIT_STATUS[found.verdict])
