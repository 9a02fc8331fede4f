"""From reruns of a test to its verdict. How a test is rerun is the caller's business."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from numerics._formats import FORMATS
from numerics.policy.ops import op_class
from numerics.portability.records import (
    INSENSITIVE,
    NON_PORTABLE,
    NOT_APPLICABLE,
    ORDER_SENSITIVE,
    PORTABLE,
    SENSITIVE,
    UNKNOWN,
    Finding,
)
from numerics.portability.remedies import remedy
from numerics.portability.variants import CONTROL, CUDA, EXACT, ORDERS, Variant, too_narrow
from numerics.portability.watching import Touched
from numerics.simulation.interception import Use

_CONFIRMATIONS = 3
_FLAKY = "it is flaky, or cannot run twice: the same arithmetic does not always give the same outcome"


class NoAnswerError(Exception):
    """A rerun neither passed nor failed."""

    def __init__(self, reason: str, basis: str = "simulated") -> None:
        super().__init__(reason)
        self.basis = basis

    def finding(self) -> Finding:
        return Finding(UNKNOWN, self.basis, str(self))


@dataclass(frozen=True)
class OnCuda:
    """The outcome on a real GPU, now or in a recording."""

    passed: bool
    basis: str


@dataclass(frozen=True)
class Trial:
    passed: bool
    uses: Mapping[Use, tuple[dict[str, str], ...]] = field(default_factory=dict)
    """The simulated ops in the order of their first use, each with the evidence for its rules."""
    unmodelled: frozenset[str] = frozenset()


Rerun = Callable[[Variant], Trial]


def portability(passed: bool, touched: Touched, rerun: Rerun, on_cuda: OnCuda | None = None) -> Finding:
    """`passed` is the outcome on the CPU."""
    try:
        return _portability(passed, touched, rerun, on_cuda)
    except NoAnswerError as error:
        return error.finding()


def _portability(passed: bool, touched: Touched, rerun: Rerun, real: OnCuda | None) -> Finding:
    basis, on_cuda = (real.basis, real.passed) if real else ("simulated", None)
    there = "CUDA" if basis == "measured" else f"{basis} CUDA"
    trial = rerun(CUDA) if touched.differing and on_cuda != passed else Trial(passed)
    if (trial.passed if on_cuda is None else on_cuda) != passed:
        reason = (
            f"passes on the CPU and fails on {there}" if passed else f"fails on the CPU and passes on {there}"
        )
        finding = Finding(NON_PORTABLE, basis, reason)
        return _blamed(finding, CUDA, trial, rerun) if trial.passed != passed else finding
    if not passed:
        if touched.differing and rerun(CONTROL).passed:
            raise NoAnswerError(_FLAKY)
        finding = Finding(UNKNOWN, basis, f"it fails anyway, on the CPU and on {there}")
        if touched.half_precision() and (exact := rerun(EXACT)).passed:
            return _blamed(
                replace(finding, reason=f"{finding.reason}, which are both weak here"), EXACT, exact, rerun
            )
        return finding
    scatters = any(op_class(op) == "scatter" for op, _ in touched.sums)
    for variant in [each for each in ORDERS if touched.sums and (scatters or each.order != "shuffled")]:
        if not (reordered := rerun(variant)).passed:
            reason = f"passes on the CPU and on {there}, and fails when sums are {variant.order}"
            return _blamed(Finding(ORDER_SENSITIVE, reason=reason), variant, reordered, rerun)
    if on_cuda is None and (unmodelled := sorted(touched.unmodelled | trial.unmodelled)):
        return Finding(
            UNKNOWN, reason=f"it uses {', '.join(unmodelled)}, which is not modelled", op=unmodelled[0]
        )
    if touched.unseen:
        return _out_of_sight(touched)
    if on_cuda is None and (gone := sorted(touched.differing - {use.op for use in trial.uses})):
        return Finding(
            UNKNOWN, reason=f"{gone[0]} did not run again, so its result may be cached", op=gone[0]
        )
    return Finding(PORTABLE, basis)


def _out_of_sight(touched: Touched) -> Finding:
    return Finding(UNKNOWN, reason=f"it runs ops in {min(touched.unseen)}, where they are not simulated")


def _blamed(finding: Finding, variant: Variant, trial: Trial, rerun: Rerun) -> Finding:
    """Make sure that the arithmetic flipped the outcome, and find the op that did it."""
    flipped = trial.passed
    for _ in range(_CONFIRMATIONS):
        if rerun(CONTROL).passed == flipped or rerun(variant).passed != flipped:
            raise NoAnswerError(_FLAKY)
    uses = list(trial.uses)
    if not uses:
        return finding

    def flips(some: list[Use]) -> bool:
        return rerun(replace(variant, only=frozenset(some))).passed == flipped

    # Keep the half that flips it alone. Where it takes both, keep the first and search the second.
    context: list[Use] = []
    while len(uses) > 1:
        first, second = uses[: len(uses) // 2], uses[len(uses) // 2 :]
        if flips(context + first):
            uses = first
        else:
            context, uses = context if flips(context + second) else context + first, second
    (use,) = uses
    together = f", together with {', '.join(sorted({each.op for each in context}))}" if context else ""
    return replace(
        finding,
        reason=f"{finding.reason}{together}",
        op=use.op,
        file=use.file,
        line=use.line,
        remedy=remedy(use, reordered=variant.order is not None),
        evidence=trial.uses[use],
    )


def sensitivity(passed: bool, touched: Touched, rerun: Rerun) -> Finding:
    """Only the narrowest dtype that the test sums is narrowed, since wider sums are its reference."""
    if not touched.sums and touched.unseen:
        return _out_of_sight(touched)
    if not touched.sums:
        return Finding(NOT_APPLICABLE, reason="it uses no modelled op that accumulates")
    if not passed:
        return Finding(UNKNOWN, reason="it fails anyway")
    dtype = min((dtype for _, dtype in touched.sums), key=lambda name: FORMATS[name].precision)
    ops = {op for op, each in touched.sums if each == dtype}
    try:
        uses = [use for use in rerun(CUDA).uses if use.op in ops and use.dtype == dtype]
        trial = rerun(Variant(narrowed=dtype, only=frozenset(uses)))
        if trial.passed and uses and rerun(Variant(spoilt=True, only=frozenset(uses))).passed:
            return Finding(NOT_APPLICABLE, reason=f"it never looks at the values of its {dtype} sums")
        if not uses or (not trial.passed and not rerun(CONTROL).passed):
            raise NoAnswerError("it does not run the same way twice")
    except NoAnswerError as error:
        return error.finding()
    if not trial.passed:
        return Finding(SENSITIVE)
    return Finding(
        INSENSITIVE,
        reason=f"still passes when its {dtype} sums accumulate one by one in {too_narrow(dtype)}",
        op=uses[0].op,
        file=uses[0].file,
        line=uses[0].line,
        remedy="sum thousands of values of one sign, and compare with float64 at a tolerance of a few ULP",
    )
