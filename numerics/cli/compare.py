"""`numerics compare`"""

from typing import Annotated

import typer

from numerics.cli import common
from numerics.reporting.comparison import comparison_lines
from numerics.reporting.documents import write_document


def compare(
    target: common.Target,
    backend: common.Backends = None,
    dtype: common.Dtype = None,
    policy: common.PolicyName = None,
    per_op: Annotated[
        bool, typer.Option("--per-op", help="Also judge each op on the backend's own inputs to it.")
    ] = False,
    inputs: common.Inputs = None,
    seed: common.Seed = None,
    timeout: common.Timeout = None,
    json: common.Json = None,
    verbose: common.Verbose = False,
) -> None:
    """Run a model on backends, and judge each against float64."""
    with common.working() as progress:
        progress("importing torch")
        from numerics.comparison.comparing import Request, run_comparison
        from numerics.program.targets import load_target

        request = Request.of(backend, dtype, policy, seed, timeout, progress)
        request.warm()
        progress(f"loading {target}")
        comparison = run_comparison(load_target(target, request.seed, inputs), request, target, per_op)
    common.show(comparison_lines(comparison))
    write_document(json, "compare", comparison)
    raise typer.Exit(common.EXIT_STATUS[comparison.verdict])
