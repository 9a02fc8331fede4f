"""From reruns of a test to its verdict. How a test is rerun is the caller's business."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from numerics._support.formats.floats import FORMATS, HALVES
from numerics._support.halving import failing_items
from numerics.policy.ops import PRODUCTS, SUMMING, family, op_class
from numerics.pytest_plugin.portability.guarded_flags import GuardedFlag
from numerics.pytest_plugin.portability.other_answers import has_many_answers
from numerics.pytest_plugin.portability.records import (
    INSENSITIVE,
    MAY_DIFFER,
    NON_PORTABLE,
    NOT_APPLICABLE,
    ORDER_SENSITIVE,
    PORTABLE,
    SENSITIVE,
    UNKNOWN,
    Assessment,
    Objection,
)
from numerics.pytest_plugin.portability.scenarios import (
    CHOSEN,
    CONTROL,
    CUDA,
    EXACT,
    MIRRORED,
    ORDERS,
    SCREEN,
    STREAMS,
    Scenario,
    too_narrow,
)
from numerics.pytest_plugin.portability.streams import Draw
from numerics.pytest_plugin.portability.watch import Touched
from numerics.runners.simulation.interception import Use

_CONFIRMATIONS = 3
_FLAKY = "it is flaky, or cannot run twice: the same arithmetic does not always give the same outcome"


class NoAnswerError(Exception):
    """A rerun neither passed nor failed."""

    def __init__(self, reason: str, basis: str = "simulated") -> None:
        super().__init__(reason)
        self.basis = basis

    def finding(self) -> Assessment:
        return Assessment(UNKNOWN, self.basis, str(self))


@dataclass(frozen=True)
class OnCuda:
    """The outcome on a real GPU, now or in a recording."""

    passed: bool
    basis: str


@dataclass(frozen=True)
class Trial:
    """The outcome of one rerun, and what it simulated."""

    passed: bool
    uses: Mapping[Use, tuple[dict[str, str], ...]] = field(default_factory=dict)
    """The simulated ops in the order of their first use, each with the evidence for its rules."""
    unmodelled: frozenset[str] = frozenset()
    run: frozenset[str] = frozenset()
    """Its ops, whether they were simulated or not."""
    stood_in: frozenset[str] = frozenset()
    """Ops with no model that were given another result than the CPU's."""
    inherited: frozenset[str] = frozenset()
    """The ops behind tensors that it found ready, and that the CPU had computed."""
    guarded: GuardedFlag | None = None
    """A precision flag that only a run on a GPU would set."""
    objections: Mapping[Use, Objection] = field(default_factory=dict)
    """The calls that CUDA refuses or may refuse."""
    draws: tuple[Draw, ...] | None = None
    """In their order. None where they were not watched."""


Rerun = Callable[[Scenario], Trial]


def portability(
    passed: bool, touched: Touched, rerun: Rerun, on_cuda: OnCuda | None = None, can_screen: bool = False
) -> Assessment:
    """`passed` is the outcome on the CPU. `can_screen` says that `rerun` heeds `Scenario.screens`."""
    try:
        return _portability(passed, touched, rerun, on_cuda, can_screen)
    except NoAnswerError as error:
        return error.finding()


def _portability(
    passed: bool, touched: Touched, rerun: Rerun, real: OnCuda | None, can_screen: bool
) -> Assessment:
    basis, on_cuda = (real.basis, real.passed) if real else ("simulated", None)
    there = "CUDA" if basis == "measured" else f"{basis} CUDA"
    depends = touched.differing or touched.unmodelled
    trial = rerun(CUDA) if depends and on_cuda != passed else Trial(passed)
    may_choose = real is None and touched.has_choice()
    if (trial.passed if on_cuda is None else on_cuda) != passed:
        reason = (
            f"passes on the CPU and fails on {there}" if passed else f"fails on the CPU and passes on {there}"
        )
        finding = Assessment(NON_PORTABLE, basis, reason)
        if may_choose and rerun(CHOSEN).passed == passed:
            finding = Assessment(MAY_DIFFER, basis, f"{reason}, unless the device makes another choice")
        return _blamed(finding, CUDA, trial, rerun) if trial.passed != passed else finding
    if not passed:
        if touched.differing and rerun(CONTROL).passed:
            raise NoAnswerError(_FLAKY)
        finding = Assessment(UNKNOWN, basis, f"it fails anyway, on the CPU and on {there}")
        if touched.half_precision() and (exact := rerun(EXACT)).passed:
            return _blamed(
                replace(finding, reason=f"{finding.reason}, which are both weak here"), EXACT, exact, rerun
            )
        return finding
    scatters = any(op_class(op) == "scatter" for op, _ in touched.sums)
    sums_there = real is not None or any((use.op, use.dtype) in touched.sums for use in trial.uses)
    orders = [
        order for order in ORDERS if touched.sums and sums_there and (scatters or order.order != "shuffled")
    ]
    if can_screen and orders and rerun(replace(SCREEN, chosen=may_choose)).passed:
        orders, may_choose = [], False
    for scenario in orders:
        if not (reordered := rerun(scenario)).passed:
            reason = f"passes on the CPU and on {there}, and fails when sums are {scenario.order}"
            return _blamed(Assessment(ORDER_SENSITIVE, reason=reason), scenario, reordered, rerun)
    if may_choose and not (chosen := rerun(CHOSEN)).passed:
        reason = f"passes on the CPU, and fails on {there} only under a choice that is the device's"
        return _blamed(Assessment(MAY_DIFFER, reason=reason), CHOSEN, chosen, rerun)
    if real is None and (doubt := _on_other_streams(touched, trial.draws, rerun) or _doubt(touched, trial)):
        return doubt
    if (open_ended := sorted(filter(has_many_answers, trial.stood_in))) and not rerun(MIRRORED).passed:
        reason = f"its outcome depends on the signs, or the order, of {open_ended[0]}, which is not modelled"
        return Assessment(UNKNOWN, reason=reason, op=open_ended[0])
    if touched.unseen:
        return _out_of_sight(touched)
    if stood_in := sorted(trial.stood_in & touched.unmodelled):
        reason = f"{', '.join(stood_in)} is not modelled, and it passes with twice the CPU's error there"
        return Assessment(PORTABLE, basis, reason)
    return Assessment(PORTABLE, basis)


def _on_other_streams(touched: Touched, draws: tuple[Draw, ...] | None, rerun: Rerun) -> Assessment | None:
    """The verdict on a test that needs the CPU's random numbers.

    It is no flag: a library may keep its draws on the CPU in ways that cannot be seen without a GPU.
    """
    for scenario in STREAMS if touched.draws() else ():
        if draws is not None:
            if not any(draw.is_on_device for draw in draws):  # It draws on the CPU wherever it runs.
                break
            if (quick := rerun(replace(scenario, draws=draws))).passed and quick.draws == draws:
                continue
        trial = rerun(scenario)
        draws = trial.draws or ()
        if not trial.passed:
            use = next((draw.use for draw in draws if draw.is_on_device), None)
            if use is None or not rerun(CONTROL).passed:
                raise NoAnswerError(_FLAKY)
            reason = "it fails on other random numbers, and CUDA draws others from the same seed"
            return Assessment(UNKNOWN, reason=reason, op=use.op, file=use.file, line=use.line)
    return None


def doubted(op: str, objection: Objection, file: str | None = None, line: int | None = None) -> Assessment:
    reason = f"{op} {objection.reason}, if a run on a GPU makes this call there"
    return Assessment(UNKNOWN, reason=reason, op=op, file=file, line=line)


def _doubt(touched: Touched, trial: Trial) -> Assessment | None:
    """Why a pass on simulated CUDA may not speak for the real thing."""
    for use, objection in trial.objections.items():
        if not objection.is_certain:
            return doubted(use.op, objection, use.file, use.line)
    if unmodelled := sorted(trial.unmodelled):
        reason = f"it uses {', '.join(unmodelled)}, which is not modelled"
        return Assessment(UNKNOWN, reason=reason, op=unmodelled[0])
    if trial.guarded and not trial.guarded.only_tightens and any(map(_follows_flags, trial.uses)):
        return _unfollowed(trial.guarded)
    if trial.inherited:
        op = min(trial.inherited)
        return Assessment(UNKNOWN, reason=f"it reads a result of {op} that was cached before it ran", op=op)
    if gone := sorted((touched.differing | touched.unmodelled) - trial.run - trial.unmodelled):
        reason = f"{gone[0]} did not run again, so its result may be cached"
        return Assessment(UNKNOWN, reason=reason, op=gone[0])
    return None


def _follows_flags(use: Use) -> bool:
    return op_class(use.op) in (*PRODUCTS, "composite")


def _unfollowed(flag: GuardedFlag) -> Assessment:
    return Assessment(UNKNOWN, reason=f"it sets a precision flag only on a GPU, at {flag.place}")


def _out_of_sight(touched: Touched) -> Assessment:
    return Assessment(UNKNOWN, reason=f"it runs ops in {min(touched.unseen)}, where they are not simulated")


def _blamed(finding: Assessment, scenario: Scenario, trial: Trial, rerun: Rerun) -> Assessment:
    """Make sure that the arithmetic flipped the outcome, and find the op that did it."""
    flipped = trial.passed
    for _ in range(_CONFIRMATIONS):
        if rerun(CONTROL).passed == flipped or rerun(scenario).passed != flipped:
            raise NoAnswerError(_FLAKY)
    uses = list(trial.uses)
    if not uses:
        return finding

    simulated = set(uses)

    def flips_without(group: Sequence[Use]) -> bool:
        rest = frozenset(simulated.difference(group))
        if flips := bool(rest) and rerun(replace(scenario, only=rest)).passed == flipped:
            simulated.difference_update(group)
        return flips

    # The later ops are left out first, so that of several which would each flip it, the earliest is blamed.
    # Before them go the ops with no model, since a flip that needs none of those is certain.
    order = sorted(uses, key=lambda other: other.op in trial.stood_in)[::-1]
    use, *context = failing_items(order, flips_without)
    if trial.guarded and scenario.order is None and any(map(_follows_flags, (use, *context))):
        return _unfollowed(trial.guarded)
    if objection := trial.objections.get(use):
        if not objection.is_certain:
            return doubted(use.op, objection, use.file, use.line)
        reason = f"{finding.reason}: {use.op} {objection.reason} ({objection.source})"
        return replace(
            finding, reason=reason, op=use.op, file=use.file, line=use.line, remedy=objection.remedy
        )
    if use.op in trial.stood_in:
        reason = f"its outcome depends on the last bits, or the signs, of {use.op}, which is not modelled"
        return Assessment(UNKNOWN, reason=reason, op=use.op, file=use.file, line=use.line)
    together = f", together with {', '.join(sorted({other.op for other in context}))}" if context else ""
    return replace(
        finding,
        reason=f"{finding.reason}{together}",
        op=use.op,
        file=use.file,
        line=use.line,
        remedy=remedy(use, reordered=scenario.order is not None),
        evidence=trial.uses[use],
    )


def sensitivity(passed: bool, touched: Touched, rerun: Rerun) -> Assessment:
    """Only the narrowest dtype that the test sums is narrowed, since wider sums are its reference."""
    if not touched.sums and touched.unseen:
        return _out_of_sight(touched)
    if not touched.sums:
        return Assessment(NOT_APPLICABLE, reason="it uses no modelled op that accumulates")
    if not passed:
        return Assessment(UNKNOWN, reason="it fails anyway")
    dtype = min((dtype for _, dtype in touched.sums), key=lambda name: FORMATS[name].precision)
    ops = {op for op, name in touched.sums if name == dtype}
    try:
        uses = [use for use in rerun(Scenario(refuses=False)).uses if use.op in ops and use.dtype == dtype]
        trial = rerun(Scenario(narrowed=dtype, only=frozenset(uses)))
        if trial.passed and uses and rerun(Scenario(spoilt=True, only=frozenset(uses))).passed:
            return Assessment(NOT_APPLICABLE, reason=f"it never looks at the values of its {dtype} sums")
        if not uses or (not trial.passed and not rerun(CONTROL).passed):
            raise NoAnswerError("it does not run the same way twice")
    except NoAnswerError as error:
        return error.finding()
    if not trial.passed:
        return Assessment(SENSITIVE)
    return Assessment(
        INSENSITIVE,
        reason=f"still passes when its {dtype} sums accumulate one by one in {too_narrow(dtype)}",
        op=uses[0].op,
        file=uses[0].file,
        line=uses[0].line,
        remedy="sum thousands of values of one sign, and compare with float64 at a tolerance of a few ULP",
    )


_DERIVE = "compare with a float64 reference by numerics.assert_close(actual, expected, op={name!r}, args=...)"


def remedy(use: Use, reordered: bool = False) -> str:
    name, kind = family(use.op), op_class(use.op)
    derive = _DERIVE.format(name=use.op.split(".")[1])
    if name in ("topk", "sort"):
        return "ties may come in any order: compare the values, make them distinct, or use sort(stable=True)"
    if name == "scatter" or (name == "index_put" and use.dtype not in HALVES and not reordered):
        return "where an index is repeated, any write may win: make the indices distinct"
    if kind == "cast":
        return "a cast of NaN or of a value out of range is undefined: use nan_to_num and clamp first"
    if reordered:
        return f"no order of summation is promised: {derive}, or use values whose sums are exact"
    if kind in ("convolution", "matmul") and use.dtype == "float32":
        flag = "cudnn" if kind == "convolution" else "cuda.matmul"
        return f"CUDA can use TF32: set torch.backends.{flag}.allow_tf32 = False, or allow an error of 1e-3"
    if use.dtype in HALVES and kind in (*SUMMING, "interpolation", "range"):
        return f"the devices round {use.dtype} at different points: compute this op in float32, or {derive}"
    if kind == "scatter":
        return f"CUDA's atomics race: call torch.use_deterministic_algorithms(True), or {derive}"
    return f"the devices differ in the last bits here: {derive}"
