"""`numerics diagnose`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from numerics._support.files import write_atomically
from numerics.cli import common
from numerics.cli.next_steps import after_diagnose
from numerics.cli.progress import StepLines, working
from numerics.diagnosis.records import Diagnosis
from numerics.reporting.diagnosis import finding_lines, suspect_lines, verdict_lines
from numerics.reporting.documents import write_document

_INTERRUPTED = 130


class _Report:
    """Prints the verdict, and then the suspects, while the search goes on."""

    def __init__(self, progress: StepLines) -> None:
        self._progress, self._has_suspects = progress, False
        self.latest: Diagnosis | None = None

    def tell(self, so_far: Diagnosis) -> None:
        lines = [] if self.latest else verdict_lines(so_far)
        lines += [] if self._has_suspects or so_far.fix else suspect_lines(so_far.culprits)
        self.latest, self._has_suspects = so_far, self._has_suspects or bool(so_far.steps)
        if lines:
            with self._progress.paused():
                common.show(lines)


@common.with_options()
def diagnose(
    context: typer.Context,
    target: common.Target,
    backend: common.Backend = None,
    candidate: common.Candidate = None,
    fix: Annotated[
        Path | None,
        typer.Option(
            metavar="F.toml|F.onnx", callback=common.report_file, help="Write a policy, or the mended model."
        ),
    ] = None,
    repro: Annotated[
        Path | None,
        typer.Option(
            metavar="F.py|F.onnx",
            callback=common.report_file,
            help="Write a small case of the fault.",
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", callback=common.report_file, help="Write one offline page.")
    ] = None,
    memory_budget: Annotated[
        float | None,
        typer.Option(metavar="MIB", help="Intermediate values to hold at once. 1024 by default."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="For confirming and shrinking. 16 to 256 by default.")
    ] = None,
    search_time: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Bound those trials by the clock.")
    ] = None,
    inputs: common.Inputs = None,
    json: common.Json = None,
    verbose: common.Verbose = False,
    **options: Any,
) -> None:
    """Name the op behind an accuracy drop, its cause, and the smallest verified fix."""
    with working("importing torch") as progress:
        with common.importing():
            from numerics.comparison.request import Request
            from numerics.comparison.targets import is_onnx, load_target
            from numerics.diagnosis.deploy.repro import data_path, inputs_path
            from numerics.diagnosis.diagnose import run_diagnosis
            from numerics.diagnosis.search.limits import Limits

            if not is_onnx(target):  # It brings in Dynamo, which an export would import at a higher cost.
                import numerics.model.casts.patching.patch  # noqa: F401

        request = Request.of(backend, progress, candidate=candidate, **options)
        limits = Limits.of(memory_budget, search_time, trials)
        read: list[str | Path] = [*request.policy.files, *common.files_inside([request.samples, candidate])]
        for output in filter(None, (fix, repro, html, json)):
            common.refuse_replacing(output, read)
        if repro:
            is_graph = any(map(is_onnx, (repro, target, candidate, fix)))
            if is_graph and not is_onnx(repro):
                common.refuse_replacing(repro := repro.with_suffix(".onnx"), [*read, *(context.obj or ())])
            beside = inputs_path(repro) if is_graph else data_path(repro)
            common.refuse_replacing(beside, [*read, *(context.obj or ())])
        request.start(target)
        call = load_target(target, request.seed, inputs)
        report = _Report(progress)
        try:
            diagnosis = run_diagnosis(call, request, target, limits, fix, repro, report.tell)
        except KeyboardInterrupt:
            if report.latest is None:
                raise
            diagnosis = replace(report.latest, interrupted=True)
            if fix and not is_onnx(fix) and diagnosis.fix and diagnosis.fix.verified:
                write_atomically(fix, diagnosis.fix.policy)
                diagnosis = replace(diagnosis, written=(str(fix),))
    written = [diagnosis.repro] if diagnosis.repro else []
    written += [str(inputs_path(repro))] if repro and diagnosis.repro and is_onnx(repro) else []
    written += diagnosis.written
    if html:
        from numerics.reporting.page import diagnosis_page

        write_atomically(html, diagnosis_page(diagnosis))
        written.append(str(html))
    common.show([] if report.latest else verdict_lines(diagnosis))
    common.show([*finding_lines(diagnosis, written), *after_diagnose(diagnosis, context.params)])
    write_document(json, "diagnose", diagnosis)
    raise typer.Exit(_INTERRUPTED if diagnosis.interrupted else common.EXIT_STATUS[diagnosis.verdict])
