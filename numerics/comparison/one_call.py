"""One call of one backend, from its subject to its result."""

from dataclasses import replace

from numerics._support.errors import summarize
from numerics.comparison.check import Checked, check
from numerics.comparison.reference import NoReferenceError, Subject
from numerics.model.runs import Ran, Stopped
from numerics.reference.judge.judge import judge
from numerics.reference.judge.records import INCONCLUSIVE, Result
from numerics.runners.candidates.base import Candidate
from numerics.runners.runner import Executor


def blank_result(case: str, executor: Executor, dtype: str) -> Result:
    label, basis = executor.backend.label, executor.backend.facts.basis
    blank = Result(case, label, dtype, None, INCONCLUSIVE, "capture", basis)
    return replace(blank, versions=executor.backend.versions(), candidate=candidate_name(executor))


def candidate_name(executor: Executor) -> str | None:
    shipped = executor.backend if isinstance(executor.backend, Candidate) else executor.candidate
    return shipped.name if shipped else None


def check_backend(
    subject: Subject, executor: Executor, case: str, per_op: bool = False, ran: Ran | Stopped | None = None
) -> Checked:
    """Check the subject on one backend. `ran` is the backend's call on it, if that has been made."""
    blank = blank_result(case, executor, subject.source.dtype)
    try:
        rewritten, expectation = subject.prepared_for(executor)
        blank = replace(blank, applied=tuple(map(str, rewritten.applied)))
        if (
            isinstance(executor.backend, Candidate) and ran
        ):  # It has no ops to show, and no other ways to run.
            return Checked(judge(expectation, ran, blank), ran, executor)
        return check(expectation, executor, blank, ran, per_op)
    except NoReferenceError as error:
        stopped = Stopped(error.stage, str(error))
    except (RuntimeError, IndexError) as error:
        stopped = Stopped("reference", f"the reference failed: {summarize(error)}")
    return Checked(replace(blank, stage=stopped.stage, reason=stopped.reason), stopped, executor)
