"""Judging each op on the backend's own inputs to it."""

import math
from dataclasses import replace

import torch
from torch import Tensor, fx

from numerics._support.errors import OpError, summarize
from numerics._support.formats.floats import format_of
from numerics._support.formats.rounding import ulp
from numerics._support.tensors import is_inexact, results_of, tensors_in
from numerics._support.torch_internals import OpOverload
from numerics.model.program.nodes import info, op_of, site_of
from numerics.model.program.observations import Observation
from numerics.policy.lookup import Tolerance
from numerics.policy.ops import EXACT_CLASSES, family
from numerics.reference.births import UNINITIALISED
from numerics.reference.exact_op import ExactOp
from numerics.reference.judge.checks import malformed
from numerics.reference.judge.elements import Excess, excess
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, OpResult
from numerics.reference.judge.truncation import TRUNCATED, truncation
from numerics.reference.spreads.spread import rms, size_of
from numerics.reference.ties import selection_of
from numerics.reference.wide_nodes import run_as_written

HIDDEN_OPS = "the ops inside a branch or loop cannot be exposed"


def has_defined_values(node: fx.Node) -> bool:
    return any(info(node).dtypes) and family(op_of(node)) not in UNINITIALISED


def judge_op(seen: Observation, tolerance: Tolerance, fused: bool) -> OpResult:
    """With `fused`, the op may have read its inputs before they were rounded for us to see."""
    site, details = site_of(seen.node), info(seen.node)
    place = details.module, details.file, details.line
    blank = OpResult(seen.node.name, site.op, tolerance.op_class, site.dtype, *place, PASS, str(tolerance))
    if not isinstance(seen.node.target, OpOverload):
        return replace(blank, verdict=INCONCLUSIVE, reason=HIDDEN_OPS)
    exact_op = ExactOp(seen.node, seen.args, seen.kwargs, tolerance)
    try:
        if exact_op.only_moved_to(seen.results):
            return blank
        exact_op.results  # noqa: B018
    except OpError as error:
        return replace(
            blank, verdict=INCONCLUSIVE, reason=f"its inputs are already invalid: {summarize(error, 120)}"
        )
    found = check_op(seen, exact_op, fused)
    if isinstance(found, str):
        return replace(blank, verdict=FAIL, tolerance_used=math.inf, reason=found)
    if found.over and fused and hides_overflow(seen):
        reason = "an input overflows when exposed, and the backend may have read it wider"
        return replace(blank, verdict=INCONCLUSIVE, reason=reason)
    if tolerance.kind == "unclassified" and found.over:
        return replace(blank, verdict=INCONCLUSIVE, reason=f"it has no class to judge by; {found}")
    judged = replace(blank, tolerance_used=found.used)
    return replace(judged, verdict=FAIL, reason=str(found)) if found.over else judged


def hides_overflow(seen: Observation) -> bool:
    """Whether a half-precision input is infinite here, and so perhaps not inside a fused kernel."""
    inputs = tensors_in((seen.args, seen.kwargs))
    return any(tensor.dtype == torch.float16 and bool(tensor.isposinf().any()) for tensor in inputs)


def check_op(seen: Observation, exact_op: ExactOp, fused: bool, reading: str | None = None) -> Excess | str:
    """The worst of the op's results, or how one is malformed.

    With `reading`, a fused op is forgiven only for reading inputs of that dtype unrounded.
    """
    assert isinstance(seen.node.target, OpOverload)
    worst = Excess(0.0)
    for index, (actual, exact) in enumerate(zip(seen.results, exact_op.results, strict=False)):
        if actual is None or not isinstance(exact, Tensor):
            continue
        dtype = info(seen.node).dtypes[index]
        if actual.dtype != dtype:  # For a few saved statistics, torch's kernel and its tracer disagree.
            dtype = results_of(run_as_written(seen.node, seen.args, seen.kwargs))[index].dtype
        if problem := malformed(actual, exact.shape, dtype):
            return problem
        is_last = index == len(exact_op.results) - 1
        if is_last and (selection := selection_of(seen.node.target, seen.args, seen.kwargs, exact)):
            exact = selection.reconcile(actual, exact)
        if torch.equal(actual.to(exact.dtype), exact):
            continue
        allowed = exact_op.allowed(index, dtype) + seen.slack_of(index)
        found = excess(actual, exact, allowed, may_overflow=True)
        if found.over and fused:
            found = excess(
                actual, exact, allowed + _unseen_rounding(seen, exact_op, index, reading), may_overflow=True
            )
        must_round = exact_op.tolerance.kind != "unclassified" and not exact_op.tolerance.may_truncate
        if not found.over and must_round and not seen.slack and (cut := truncation(actual, exact)):
            found = replace(found, used=TRUNCATED, over=actual.numel(), flaw=cut)
        worst = max(worst, found, key=lambda other: other.used)
    return worst


def _unseen_rounding(seen: Observation, exact_op: ExactOp, index: int, reading: str | None) -> Tensor:
    """How far the result moves when each computed input moves by the half step that rounding hides."""
    exact = exact_op.results[index]
    generator = torch.Generator().manual_seed(0)
    elementwise = exact_op.tolerance.op_class in ("pointwise", *EXACT_CLASSES)
    total = torch.zeros(exact.shape, dtype=torch.float64)
    for source, tensor in seen.inputs().items():
        form = format_of(tensor.dtype)
        is_computed = source.op == "call_function" and not tensor.is_complex()
        if not is_computed or form is None or reading not in (None, form.name):
            continue
        step = ulp(size_of(tensor.double()), form) / 2
        if reading is None:  # A fused kernel may also reach the value by a formula that agrees only normwise.
            step += 4 * min(form.roundoff, 2.0**-24) * rms(tensor.double())
        move = torch.zeros_like(total)
        random = [torch.rand(tensor.shape, generator=generator).round() * 2 - 1 for _ in range(4)]
        for signs in (torch.tensor(1), torch.tensor(-1), *random):
            moved = exact_op.with_input(tensor, tensor.double() + signs * step).results[index]
            if moved.shape == exact.shape:
                gap = moved - exact if is_inexact(moved) else moved.double() - exact.double()
                move = move.maximum(size_of(gap))
        total += move if elementwise else 2 * (move + move.mean())
    return total
