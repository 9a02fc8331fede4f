"""The verdict on decoding: each step's logits go to `judge`, and the steps then make one answer."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from numerics._support.errors import counted
from numerics._support.formats.floats import HALVES
from numerics.model.runs import Run
from numerics.reference.expectation import Expectation
from numerics.reference.judge.claims import failing
from numerics.reference.judge.judge import judge
from numerics.reference.judge.measure import measure
from numerics.reference.judge.noise import typical
from numerics.reference.judge.records import EXPORT, FAIL, PASS, PRECISION, Result, StepResult, Unchecked
from numerics.reference.spreads.spread import rms
from numerics.reference.steps import StepExpectation

DECODING_CLAIM = "decoding"
_ONE_IN = 16
"""So few of the steps may be outliers."""
_STANDS_OUT = 3
"""An error of fewer times the noise has failed for its shape, and not for its size."""


@dataclass(frozen=True)
class Decoded:
    """What decoding from one prompt came to."""

    results: tuple[Result, ...] = ()
    """The judge's on each step."""
    steps: tuple[StepResult, ...] = ()
    reason: str | None = None
    """Why it fails, if it does."""
    blame: str | None = None
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()
    stands_alone: bool = False
    """Whether the call itself returns only token ids, whose distance as numbers means nothing."""

    @property
    def first_failure(self) -> int | None:
        return next((index for index, step in enumerate(self.steps) if step.verdict == FAIL), None)

    @property
    def severity(self) -> tuple[int, float]:
        return max((result.severity for result in self.results), default=(-1, 0.0))


def undecoded(reason: str, waived: bool = False) -> Decoded:
    return Decoded(unchecked=(Unchecked(DECODING_CLAIM, f"decoding was not judged: {reason}", waived),))


def judge_steps(whole: Expectation, name: str, logits: Tensor, run: Run, count: int) -> Decoded:
    """`logits` are by row, step and token. The last `count` positions of the output `name` are the steps.

    `run` has what else is known of the call.
    """
    expectations = [StepExpectation.of(whole, name, index - count) for index in range(logits.shape[1])]
    results = _results(expectations, logits.to(whole.lineage[name].dtype), run, count)
    steps, answer, notes = list[StepResult](), list[str](), list[str]()
    for index, (expectation, result) in enumerate(zip(expectations, results, strict=True)):
        actual = logits[:, index]
        truth = expectation.truth.outputs[name].value
        row, token, expected = _tokens(actual, truth)
        steps.append(StepResult(result.relative_l2, token, expected, result.verdict))
        if result.verdict == FAIL and not answer:
            answer.append(
                _failure(result, replace(expectation, quantised=run.audit.format if run.audit else None))
            )
        if token != expected and not notes:
            where = f"token {index}" + (f" of row {row}" if len(truth) > 1 else "")
            notes.append(f"{where} differs{_tie(result, actual[row], truth[row], token, expected)}")
    failed = [index for index, step in enumerate(steps) if step.verdict == FAIL]
    return Decoded(
        tuple(results),
        tuple(steps),
        f"in decoding, {_when(failed, count)} {answer[0]}" if failed else None,
        results[failed[0]].blame if failed else None,
        tuple(_unchecked(results)),
        tuple(notes),
    )


def _results(expectations: Sequence[StepExpectation], logits: Tensor, run: Run, count: int) -> list[Result]:
    """In 16 bits the baseline has most of a sound run's error, so other steps' can stand in for draws.

    That error has long tails, and of many steps a few will be far out. Those few may be as far out as the
    baseline's own worst steps are. A step fails only against real draws.
    """

    def judged(index: int, expectation: StepExpectation) -> Result:
        names = expectation.program.output_names
        outputs = (logits[:, index].contiguous() if name == expectation.name else None for name in names)
        return judge(expectation, replace(run, outputs=tuple(outputs)))

    def left() -> list[int]:
        return [index for index, result in enumerate(results) if result.verdict != PASS]

    def admit_outliers() -> None:
        for index in left() if len(left()) <= max(1, count // _ONE_IN) else ():
            result = judged(index, expectations[index].among_the_noisiest(count))
            results[index] = result if result.verdict == PASS else results[index]

    first = expectations[0]
    if first.lineage[first.name].gate not in HALVES or count < 2 or run.audit:
        return [judged(index, expectation) for index, expectation in enumerate(expectations)]
    results = [judged(index, one.among_neighbours(count)) for index, one in enumerate(expectations)]
    admit_outliers()
    for index in left():
        results[index] = judged(index, expectations[index])
    admit_outliers()
    return results


def of_the_export(decoded: Decoded) -> Decoded:
    """For a file that fails as well where we run its graph ourselves."""
    reason = f"{decoded.reason}. The export is wrong: its own graph errs too when it is given a past"
    return replace(decoded, reason=reason, blame=EXPORT)


def _tokens(actual: Tensor, truth: Tensor) -> tuple[int, int, int]:
    """The first row whose token differs, or else the first, with its token and the truth's."""
    picked, wanted = actual.argmax(-1), truth.argmax(-1)
    row = int((picked != wanted).long().argmax()) if picked.shape == wanted.shape else 0
    return row, int(picked[row]), int(wanted[row])


def _tie(result: Result, actual: Tensor, truth: Tensor, token: int, expected: int) -> str:
    """Where sound arithmetic explains every logit's error, it explains their order too."""
    pair = f"{token} in place of {expected}"
    if result.verdict != PASS:
        return f": {pair}"
    gap, error = float(truth[expected] - truth[token]), rms((actual - truth).nan_to_num(0, 0, 0))
    return (
        f", and it is a tie within {result.dtype}'s noise: {pair}, whose true logits are {gap:.2g} apart, "
        f"where rounding moves a logit by about {error:.2g}"
    )


def _when(failed: Sequence[int], count: int) -> str:
    if len(failed) == count - failed[0] > 1:
        return f"from step {failed[0]}"
    return f"at step {failed[0]}" + (
        f", and at {counted(len(failed) - 1, 'later step')}," * (len(failed) > 1)
    )


def _failure(result: Result, expectation: StepExpectation) -> str:
    (output,), name = result.outputs, expectation.name
    if result.blame != PRECISION and math.isfinite(result.relative_l2):
        truth = expectation.truth.outputs[name].value
        noise = typical([measure(run.outputs[name], truth).relative_l2 for run in expectation.steady_runs(1)])
        if noise and (times := result.relative_l2 / noise) >= _STANDS_OUT:
            return (
                f"the error is {float(f'{times:.2g}'):,.0f} times the noise "
                f"(relative L2 {result.relative_l2:.3g}, where {result.dtype} explains {noise:.3g})"
            )
    return f"the logits fail ({str(output.reason).partition('; ')[0]})"


def _unchecked(results: Iterable[Result]) -> Iterable[Unchecked]:
    for index, result in enumerate(results):
        for claim in result.unchecked:
            item = DECODING_CLAIM if claim.item.startswith("output:") else claim.item
            yield Unchecked(item, f"at step {index} of decoding, {claim.reason}")


def with_decoding(result: Result, decoded: Decoded) -> Result:
    """The result of the forward pass with the steps. Each figure is the worst of them all."""
    result = replace(result, decoding=decoded.steps)
    if not decoded.results:
        return result

    measured = decoded.results if decoded.stands_alone else (result, *decoded.results)

    def worst(key: str) -> Any:
        values = [getattr(one, key) for one in measured]
        return math.nan if any(map(math.isnan, values)) else (min if key == "cosine" else max)(values)

    figures = "cosine", "relative_l2", "max_abs_error", "max_ulp", "tolerance_used"
    resolutions = (one.resolution for one in (result, *decoded.results) if one.resolution)
    result = replace(
        result, resolution=max(resolutions, default=None), **{key: worst(key) for key in figures}
    )
    return failing(result, decoded.reason, decoded.blame) if decoded.reason else result
