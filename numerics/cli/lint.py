"""`numerics lint`"""

import os
from pathlib import Path
from typing import Annotated

import typer

from numerics._support.errors import NumericsError
from numerics._support.ledger import note_read, take_written
from numerics._support.output_kinds import BASELINE, FIXED_PROGRAM, SARIF
from numerics._support.time_limits import time_limit
from numerics.cli import common
from numerics.cli.progress import working
from numerics.reporting.documents import plain, write_document
from numerics.reporting.text import safe

_ONE_MODEL = "--fix rewrites one PyTorch model. Give one factory, .pt2 file or hf:NAME."
Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET...",
        help="file.py:factory, package.module:factory, hf:NAME, run:SCRIPT.py, "
        "or a .pt2, .onnx, .mlir or TorchScript file.",
    ),
]
Sarif = Annotated[
    Path | None, typer.Option(metavar="FILE", callback=common.output(SARIF), help="Also write SARIF 2.1.0.")
]
Github = Annotated[
    bool | None,
    typer.Option("--github/--no-github", help="Also print annotations. The default under GitHub Actions."),
]
Baseline = Annotated[Path | None, typer.Option(metavar="FILE", help="Fail only on findings that it lacks.")]
WriteBaseline = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", callback=common.output(BASELINE), help="Accept today's findings, and write them here."
    ),
]
Fix = Annotated[
    Path | None,
    typer.Option(
        metavar="OUT.pt2",
        callback=common.output(FIXED_PROGRAM),
        help="Write the model with verified rewrites.",
    ),
]


def lint(
    targets: Targets,
    backend: common.Backends = None,
    dtype: common.Dtype = None,
    policy: common.PolicyName = None,
    baseline: Baseline = None,
    write_baseline: WriteBaseline = None,
    fix: Fix = None,
    sarif: Sarif = None,
    github: Github = None,
    inputs: common.Inputs = None,
    modules: common.Modules = None,
    seed: common.Seed = None,
    timeout: common.Timeout = None,
    json: common.Json = None,
    verbose: common.Verbose = False,
) -> None:
    """Hold graphs against a precision policy, without running them."""
    from numerics.linting import baseline as baselines
    from numerics.linting.linter import Linter
    from numerics.linting.saved_graphs import is_saved_graph
    from numerics.reporting.annotations import annotation_lines
    from numerics.reporting.lint import lint_lines
    from numerics.reporting.sarif import write_sarif

    if fix and (len(targets) > 1 or is_saved_graph(targets[0])):
        raise NumericsError(_ONE_MODEL)
    fixed = None
    note_read(*targets, *filter(None, (baseline, inputs)))
    with working() as progress:
        linter = Linter(backend, dtype, policy, seed, timeout, baseline, progress)
        if fix:
            from numerics.linting.passes.fix import fix_program
            from numerics.model.target import Target

            call = linter.load(targets[0], inputs)
            if not isinstance(call, Target):
                raise NumericsError(_ONE_MODEL)
            linter.add(call, targets[0], modules or ())
            names = [destination.backend for destination in linter.destinations]
            with time_limit(linter.timeout):
                fixed = fix_program(call, linter.dtype, linter.policy, linter.seed, fix, names, progress)
        else:
            linter.add_targets(targets, inputs, modules or ())
    report = linter.report(accept_all=write_baseline is not None)
    common.show(lint_lines(report))
    if fixed:
        from numerics.reporting.fixes import fix_lines

        common.show(fix_lines(fixed))
        take_written()  # Those lines name it.
    if os.environ.get("GITHUB_ACTIONS") == "true" if github is None else github:
        for line in annotation_lines(report):
            print(line)
    if write_baseline and not report.unchecked:
        baselines.write_baseline(write_baseline, report.baselined)
    elif write_baseline:
        common.show([safe(f"{write_baseline} was not written, since a graph is unchecked.")])
    write_sarif(sarif, report)
    write_document(json, "lint", {**plain(report), "fix": fixed}, report.seed)
    raise typer.Exit(common.EXIT_STATUS[report.verdict])
