"""The `check_numerics` fixture."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest
from torch import Tensor

from numerics._errors import NumericsError
from numerics._formats import float_name
from numerics._settings import anchor
from numerics.backends.registry import find_backend
from numerics.comparison.comparing import Request, run_comparison
from numerics.comparison.records import PASS, Result
from numerics.comparison.subject import NoReferenceError, Subject
from numerics.comparison.verdicts import judges_of
from numerics.policy.loading import PolicyLike
from numerics.portability.cases import CapturedCase
from numerics.portability.records import UNKNOWN, Finding
from numerics.program.capture import Call
from numerics.pytest_plugin import options, transport
from numerics.pytest_plugin.cases import split_id
from numerics.pytest_plugin.portability import CASE_FINDINGS, cuda_device
from numerics.reporting.comparison import result_lines
from numerics.reporting.documents import plain
from numerics.reporting.text import as_plain


class Checker:
    """Checks models on one backend, for one test."""

    def __init__(self, item: pytest.Item, backend: str) -> None:
        self._item, self._choices, self._calls = item, options.choices(item.config), 0
        self.backend = backend
        if not (self._choices.named and backend in self._choices.backends) and (
            reason := find_backend(self._anchored(backend)).unavailable()
        ):
            pytest.skip(f"{backend}: {reason}")

    def __call__(
        self,
        model: Any,
        args: Sequence[Any] | Tensor = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        dtype: object = None,
        policy: PolicyLike = None,
        per_op: bool = False,
    ) -> Result:
        """Like `numerics.compare`, but anything short of a pass fails the test."""
        __tracebackhide__ = True
        self._calls += 1
        case = split_id(self._item.nodeid, (self.backend,))[0] + (
            f"#{self._calls}" if self._calls > 1 else ""
        )
        chosen = self._choices
        try:
            request = Request.of(
                self._anchored(self.backend),
                dtype or chosen.dtype,
                policy or self._anchored(chosen.policy),
                chosen.seed,
                chosen.timeout,
            )
            comparison = run_comparison(
                Call.checked(model, args, kwargs),
                request,
                case,
                per_op,
                lambda subject: self._assess(subject, request),
            )
        except NumericsError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        for warning in comparison.warnings:
            warnings.warn(warning, stacklevel=2)
        result = replace(comparison.results[0], backend=self.backend)
        known = self._known_failure(result)
        expected = known is not None and result.verdict != PASS and known["stage"] == result.stage
        transport.post(
            self._item,
            "results",
            plain(result) | {"known_failure": known["reason"] if known and expected else None},
        )
        if known and expected:
            pytest.xfail(known["reason"])
        if known and result.verdict == PASS:
            pytest.fail(
                f"{self.backend} passes, but is marked as a known failure "
                f"({known['reason']}). Remove the mark.",
                pytrace=False,
            )
        if result.verdict != PASS:
            other = f"\n  The known failure is at stage {known['stage']}; this is another." if known else ""
            raise AssertionError(as_plain(result_lines(result)) + other)
        return result

    def _assess(self, subject: Subject, request: Request) -> None:
        """A captured case answers the plugin's questions itself, and on a real GPU where there is one."""
        for question in options.questions(self._item.config):
            try:
                prepared = subject.prepared(request.policy, "cuda")
            except NoReferenceError as error:
                finding = Finding(UNKNOWN, reason=str(error))
            else:
                judges, cuda = judges_of(subject, prepared), cuda_device(self._item.config)
                finding = CapturedCase(prepared.program, judges, request.executors[0], cuda).finding(question)
            self._item.stash.setdefault(CASE_FINDINGS, {}).setdefault(question, []).append(finding)

    def _anchored(self, name: str) -> str:
        """A test may change the working folder."""
        return anchor(name, self._item.config.invocation_params.dir)

    def _known_failure(self, result: Result) -> dict[str, Any] | None:
        for mark in self._item.iter_markers("numerics_known_failure"):
            try:
                known = _known(*mark.args, **mark.kwargs)
            except (TypeError, NumericsError) as error:
                usage = "numerics_known_failure(reason, backend=None, dtype=None, stage='compare')"
                raise pytest.fail.Exception(f"{error}. Write the mark as {usage}.", pytrace=False) from None
            if self.backend in (known["backend"] or [self.backend]) and result.dtype in (
                known["dtype"] or [result.dtype]
            ):
                return known
        return None


def _known(reason: str, backend: Any = None, dtype: Any = None, stage: str = "compare") -> dict[str, Any]:
    def listed(value: Any) -> list[Any]:
        return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

    return {
        "reason": reason,
        "backend": listed(backend),
        "dtype": list(map(float_name, listed(dtype))),
        "stage": stage,
    }
