"""`numerics compare`"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from numerics.cli import common
from numerics.cli.next_steps import after_compare
from numerics.cli.progress import working
from numerics.cli.scripts import Arguments
from numerics.reference.judge.records import INCONCLUSIVE, Comparison, Result, worst_verdict
from numerics.reporting.comparison import comparison_lines, early_line
from numerics.reporting.text import safe


@common.with_options()
def compare(
    context: typer.Context,
    target: common.Target,
    arguments: Arguments = None,
    backend: common.Backends = None,
    candidate: common.Candidates = None,
    inputs: common.Inputs = None,
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Store the backends' outputs, for replay:DIR.")
    ] = None,
    json: common.Json = None,
    markdown: common.Markdown = None,
    verbose: common.Verbose = False,
    **options: Any,
) -> None:
    """Judge backends, and what you ship, against the model in float64."""
    with working("importing torch") as progress:
        from numerics.comparison.compare import run_comparison
        from numerics.comparison.request import Request
        from numerics.comparison.targets import load_target, with_arguments
        from numerics.runners.recording.folder import Folder
        from numerics.runners.recording.random_inputs import RandomInputs
        from numerics.runners.recording.recorder import replayed

        target = context.params["target"] = with_arguments(target, arguments)
        request = Request.of(backend, progress, candidate=candidate, **options)
        backends = [runner.backend for runner in request.runners]
        folder = Folder.checked(record, [other.label for other in backends]) if record else None
        request = request.for_case(target, folder.save if folder else None)
        draws = RandomInputs(target, replayed(backends), keep=folder is not None)
        with request.loading(target), draws if draws.has_work else contextlib.nullcontext():
            call = load_target(target, request.seed, inputs)
        heard: list[Result] = []

        def tell(result: Result, is_finished: bool) -> None:
            heard.append(result)
            if is_finished and (result.module or len(heard) < len(backends)):
                with progress.paused():
                    common.show([early_line(result)])

        try:
            comparison = run_comparison(call, replace(request, tell=tell), target)
        except KeyboardInterrupt:
            if not heard:
                raise
            verdict = worst_verdict([INCONCLUSIVE, *(result.verdict for result in heard)])
            comparison = Comparison(
                target, request.policy.name, request.seed, verdict, tuple(heard), interrupted=True
            )
        if folder and folder.runs:
            draws.save(folder.save)
    common.show([*comparison_lines(comparison), *([safe(""), safe(folder.summary())] if folder else [])])
    common.show(steps := after_compare(comparison, context.params))
    common.report("compare", comparison, json, markdown, getattr(call, "origin", None), steps)
    raise typer.Exit(common.INTERRUPTED if comparison.interrupted else common.EXIT_STATUS[comparison.verdict])
