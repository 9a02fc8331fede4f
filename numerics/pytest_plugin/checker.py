"""The `check_numerics` fixture."""

import functools
import gc
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import pytest
from torch import Tensor

from numerics._support.errors import NumericsError
from numerics.comparison.calls import Calls
from numerics.comparison.checker import RunnerResult
from numerics.comparison.compare import run_comparison
from numerics.comparison.request import Options, Request
from numerics.comparison.targets import given_target
from numerics.diagnosis.records import Diagnosis
from numerics.model.target import Target
from numerics.model.watching.components import WatchedProgram
from numerics.pytest_plugin import commands, flags, known, options, recording, transport, unmatched
from numerics.pytest_plugin.cases import case_of, suite_case
from numerics.pytest_plugin.portability.plugin import CASE_FINDINGS
from numerics.pytest_plugin.portability.records import UNKNOWN, Assessment, verdict_row
from numerics.pytest_plugin.rows import Notes, function_of, row_of, unanswered
from numerics.reference.judge.claims import GRADIENTS_CLAIM
from numerics.reference.judge.records import BETWEEN, FAIL, PASS, Result
from numerics.reference.memo import Memos
from numerics.reporting.claims import open_items
from numerics.reporting.comparison import result_lines
from numerics.reporting.diagnosis import diagnosis_lines
from numerics.reporting.suite import DIFFERENT_FAILURE, UNEXPECTED_PASS
from numerics.reporting.text import as_plain, field
from numerics.runners.backends.registry import find_backend

_ANSWERS = pytest.StashKey[dict[str, flags.Answers]]()
"""By case, so that each further backend gets them for nothing."""
_MEMOS = pytest.StashKey[Memos]()
_MEMO_BYTES = 1 << 29
"""Room for the truths of a function's cases, since pytest runs them all on one backend before the next."""


class CheckNumerics:
    """Checks models on one backend, for one test."""

    def __init__(self, item: pytest.Item, backend: str) -> None:
        self._item, self._choices, self._calls = item, options.choices(item.config), 0
        self.backend = backend
        try:
            found, self._suite = find_backend(options.anchored(backend, self._item.config)), suite_case(item)
        except NumericsError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if not (self._choices.named and backend in self._choices.backends) and (
            reason := found.unavailable()
        ):
            pytest.skip(f"{backend}: {reason}")
        self._names = {backend, found.name, Path(backend).name}
        self._case = case_of(item, backend)
        self._notes = Notes(
            op=self._suite.op if self._suite and self._suite.op else function_of(self._case),
            name=self._suite.name if self._suite else None,
            replay=commands.replay(item, backend),
            diagnose=commands.diagnose(item, backend, self._suite),
        )
        dtype = self._suite.dtype if self._suite else "unknown"
        transport.post(
            item, "started", unanswered(self._case, backend, dtype, found.facts.basis, self._notes)
        )
        if reporter := item.config.pluginmanager.getplugin(unmatched.NAME):
            reporter.report(item, known.sources(item.config, self._names, bool(self._suite)))

    def __call__(
        self,
        model: Any,
        args: Sequence[Any] | Tensor = (),
        kwargs: Mapping[str, Any] | None = None,
        **given: Unpack[Options],
    ) -> Result:
        """Like `numerics.compare`, but anything short of a pass fails the test."""
        __tracebackhide__ = True
        self._calls += 1
        case = self._case + (f"#{self._calls}" if self._calls > 1 else "")
        chosen = self._choices
        try:
            given["dtype"] = given.get("dtype") or (None if given.get("autocast") else chosen.dtype)
            given["policy"] = given.get("policy") or options.anchored(chosen.policy, self._item.config)
            given.setdefault("seed", chosen.seed)
            given.setdefault("timeout", chosen.timeout)
            is_built = given.get("candidate") is not None or given.get("build") is not None
            request = Request.of(
                None if is_built else options.anchored(self.backend, self._item.config), **given
            )
            target = given_target(model, args, kwargs, request.seed)
            if self._suite:  # A case is about its ops, on inputs that were crafted for them.
                request = replace(request.with_runners(captured=True), keeps_inputs=True)
            request = request.with_runners(cache=options.cache_folder(self._item.config))
            request = recording.for_case(self._item, request, case)
            memos = self._item.config.stash.setdefault(_MEMOS, Memos(_MEMO_BYTES))
            result, answers, diagnoses = self._compare(target, replace(request, memos=memos), case)
            memos.trim()
            names = [case, self._case, *([self._suite.name] if self._suite else [])]
            listed = known.known_for(
                self._item, self._names, names, result.dtype, request.policy.name, bool(self._suite)
            )
        except NumericsError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if (
            self._suite
            and result.verdict != FAIL
            and any(claim.item == GRADIENTS_CLAIM for claim in result.unchecked)
        ):
            pytest.skip(f"{self.backend} has no backward")
        command = commands.diagnose(
            self._item, self.backend, self._suite, bool(given.get("autocast")), request.gradients
        )
        notes = replace(self._noted(result, answers, listed), diagnose=command)
        is_wanted = self._item.config.getoption("numerics_diagnose") and not (
            notes.known_failure or notes.excused
        )
        found = diagnoses() if is_wanted else []
        culprits = tuple(culprit for diagnosis in found for culprit in diagnosis.culprits)
        notes = replace(notes, culprits=culprits, fix=found[0].fix if len(found) == 1 else None)
        transport.post(self._item, "results", row_of(result, notes))
        if notes.mismatch == UNEXPECTED_PASS:
            remedy = f"Remove it from {listed[0].origin}" if listed[0].origin else "Remove the mark"
            text = f"{self.backend} passes, but is marked as a known failure ({listed[0].entry.reason})"
            pytest.fail(f"{text}. {remedy}.", pytrace=False)
        if result.verdict == PASS:
            return result
        if notes.known_failure or notes.excused:
            pytest.xfail(notes.known_failure or f"flagged, {notes.flag}")
        lines = result_lines(result)
        if items := open_items(result):
            lines.append(
                field("", f"here, give check_numerics waive={items!r}, or put a [[waiver]] in the policy")
            )
        lines += [line for diagnosis in found for line in diagnosis_lines(diagnosis, [])]
        if notes.mismatch:
            lines.append(field("known", f"{listed[0].entry.expectation()}; this is another failure"))
        lines += [field(key, text) for key in ("flag", "replay", "diagnose") if (text := getattr(notes, key))]
        if self._suite:  # A traceback would only show the suite's one line, and takes long to make.
            pytest.fail(as_plain(lines), pytrace=False)
        raise AssertionError(as_plain(lines))

    def _compare(
        self, target: Target | WatchedProgram, request: Request, case: str
    ) -> tuple[Result, flags.Answers, Callable[[], list[Diagnosis]]]:
        """The result, the answers about the case itself, and a way to go on to a diagnosis."""
        config, suite = self._item.config, self._suite is not None
        asked = options.questions(config)
        questions = list(dict.fromkeys(["portability"] * suite + asked))
        answered = config.stash.setdefault(_ANSWERS, {}) if suite else {}

        diagnoses: list[Callable[[], Diagnosis]] = []

        def visit(calls: Calls, judged: Sequence[RunnerResult]) -> None:
            worst = max(judged, key=lambda outcome: outcome.result.severity)
            if worst.result.verdict == FAIL:
                diagnoses.append(functools.cache(functools.partial(_diagnosis, request, worst)))
                if calls.samples and config.getoption("numerics_diagnose"):
                    diagnoses[-1]()  # The samples are gone once the comparison ends.
            if questions and case not in answered and isinstance(target, Target):
                answered[case] = flags.answer(config, calls.first, request, case, questions, eager=suite)

        comparison = run_comparison(target, request, case, visit)
        if suite and len(answered) == 1:
            gc.freeze()  # All of torch is imported by now, and scanning it again costs a tenth of a run.
        for warning in comparison.warnings:
            warnings.warn(warning, stacklevel=3)
        result = max(comparison.results, key=lambda found: found.severity)
        result = (
            result if result.candidate or result.module == BETWEEN else replace(result, backend=self.backend)
        )
        unknown = dict.fromkeys(questions, Assessment(UNKNOWN, reason=result.reason))
        answers = answered.get(case, flags.Answers(unknown))
        for question in asked:
            found = self._item.stash.setdefault(CASE_FINDINGS, {}).setdefault(question, [])
            found.append(answers.findings[question])
        if suite and not asked and self._calls == 1:
            transport.post(self._item, "tests", verdict_row(self._item.nodeid, answers.findings))
        return result, answers, lambda: [diagnosis() for diagnosis in diagnoses]

    def _noted(self, result: Result, answers: flags.Answers, listed: list[known.Known]) -> Notes:
        """A flag excuses only a suite case. The user's own model must work, whatever eager makes of it."""
        notes = self._notes
        if finding := answers.findings.get("portability"):
            notes = replace(notes, portability=finding.verdict, portability_basis=finding.basis)
        notes = replace(notes, flag=answers.flag() if self._suite else None)
        if result.verdict == PASS:
            return replace(notes, mismatch=UNEXPECTED_PASS if listed and listed[0].strict else None)
        for other in listed:
            if other.entry.explains(result.stage, result.verdict, result.reason):
                return replace(notes, known_failure=other.entry.reason)
        if listed:
            return replace(notes, mismatch=DIFFERENT_FAILURE)
        return replace(notes, excused=bool(notes.flag) and answers.excuses(result, self._names))


def _diagnosis(request: Request, judged: RunnerResult) -> Diagnosis:
    from numerics.diagnosis.explored import with_found_calls
    from numerics.diagnosis.search.fixes import Verifier
    from numerics.diagnosis.search.limits import Limits
    from numerics.diagnosis.strategies import Failure, diagnose_result

    with request.working():
        verify = Verifier(judged.calls, judged.result.case)
        return with_found_calls(
            judged, verify, lambda one, check: diagnose_result(Failure(one, check, Limits()))
        )
