"""`numerics diagnose`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from numerics._support.ledger import take_written
from numerics._support.output_kinds import PAGE
from numerics._support.outputs import write_output
from numerics.cli import common
from numerics.cli.next_steps import after_diagnose
from numerics.cli.progress import StepLines, working
from numerics.cli.scripts import Arguments
from numerics.diagnosis.records import Diagnosis
from numerics.reporting.comparison import component_lines
from numerics.reporting.diagnosis import finding_lines, suspect_lines, verdict_lines


class _Report:
    """Prints the verdict, and then the suspects, while the search goes on."""

    def __init__(self, progress: StepLines) -> None:
        self._progress, self._has_suspects = progress, False
        self.latest: Diagnosis | None = None

    def tell(self, so_far: Diagnosis) -> None:
        if self.latest and self.latest.results[0].module != so_far.results[0].module:
            self.latest, self._has_suspects = None, False
        lines = [] if self.latest else verdict_lines(_titled(so_far))
        lines += [] if self._has_suspects or so_far.fix else suspect_lines(so_far.culprits)
        self.latest, self._has_suspects = so_far, self._has_suspects or bool(so_far.steps)
        if lines:
            with self._progress.paused():
                common.show(lines)


def _titled(diagnosis: Diagnosis) -> Diagnosis:
    """With one result, which for a program is that of a component with its name in the title."""
    results = diagnosis.results
    result = next((one for one in results if one.verdict == diagnosis.verdict), results[0])
    case = f"{diagnosis.case}  {result.module}" if result.module else diagnosis.case
    return replace(diagnosis, case=case, results=(result,))


@common.with_options()
def diagnose(
    context: typer.Context,
    target: common.Target,
    arguments: Arguments = None,
    backend: common.Backend = None,
    candidate: common.Candidate = None,
    fix: Annotated[
        Path | None,
        typer.Option(metavar="F.toml|F.onnx", help="Write a policy, or the mended model."),
    ] = None,
    repro: Annotated[
        Path | None,
        typer.Option(metavar="F.py|F.onnx", help="Write a small case of the fault."),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", callback=common.output(PAGE), help="Write one offline page."),
    ] = None,
    memory_budget: Annotated[
        float | None,
        typer.Option(metavar="MIB", help="Intermediate values to hold at once. 1024 by default."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="For confirming and shrinking. 16 to 256 by default.")
    ] = None,
    search_time: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Bound the whole search by the clock.")
    ] = None,
    inputs: common.Inputs = None,
    json: common.Json = None,
    markdown: common.Markdown = None,
    verbose: common.Verbose = False,
    **options: Any,
) -> None:
    """Name the op behind an accuracy drop, its cause, and the smallest verified fix."""
    with working("importing torch") as progress:
        with common.importing():
            from numerics.comparison.request import Request
            from numerics.comparison.targets import is_onnx, load_target, with_arguments
            from numerics.diagnosis.diagnose import claim_files, run_diagnosis, with_fix_so_far
            from numerics.diagnosis.search.limits import Limits

            if not is_onnx(target):  # It brings in Dynamo, which an export would import at a higher cost.
                import numerics.model.casts.patching.patch  # noqa: F401

        target = context.params["target"] = with_arguments(target, arguments)
        request = Request.of(backend, progress, candidate=candidate, **options)
        limits = Limits.of(memory_budget, search_time, trials)
        if repro and not is_onnx(repro) and any(map(is_onnx, (target, candidate, fix))):
            repro = repro.with_suffix(".onnx")
        claim_files(fix, repro)
        with request.loading(target):
            call = load_target(target, request.seed, inputs)
        report = _Report(progress)
        try:
            diagnosis = run_diagnosis(call, request, target, limits, fix, repro, report.tell)
        except KeyboardInterrupt:
            if report.latest is None:
                raise
            diagnosis = with_fix_so_far(replace(report.latest, interrupted=True), fix)
    titled = _titled(diagnosis)
    if html:
        from numerics.reporting.page import diagnosis_page

        write_output(html, PAGE, diagnosis_page(titled))
    steps = after_diagnose(titled, context.params)
    common.report("diagnose", diagnosis, json, markdown, getattr(call, "origin", None), steps)
    if titled.results[0].module:
        common.show(component_lines(diagnosis.results))
    elif not report.latest:
        common.show(verdict_lines(diagnosis))
    common.show([*finding_lines(titled, take_written()), *steps])
    raise typer.Exit(common.INTERRUPTED if diagnosis.interrupted else common.EXIT_STATUS[diagnosis.verdict])
