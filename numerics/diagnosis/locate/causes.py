"""Why an op's result is outside its tolerance."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from numerics._support.formats.floats import HALVES, format_of, name_of
from numerics._support.tensors import results_of, tensors_in
from numerics._support.torch_internals import OpOverload, named_arguments
from numerics.diagnosis.locate.suspects import Suspect
from numerics.model.program.nodes import info, op_of, parts_of
from numerics.model.program.observations import Observation
from numerics.model.program.program import Program
from numerics.model.runs import Stopped
from numerics.policy.arithmetic import Arithmetic
from numerics.policy.ops import SUMMING, family, op_class
from numerics.reference.exact_op import ExactOp
from numerics.reference.judge.elements import Excess
from numerics.reference.judge.measure import measure
from numerics.reference.judge.ops import check_op
from numerics.reference.judge.truncation import truncation
from numerics.reference.spreads.softmax import masked_scores
from numerics.reference.spreads.spread import size_of
from numerics.runners.runner import Runner
from numerics.runners.simulation.device import device_for
from numerics.runners.simulation.engine import Simulation
from numerics.runners.simulation.kernels.call import OpCall

_DISTANCES = ("cdist", "pdist", "pairwise_distance", "dist", "mse_loss")
"""The ops that a kernel may expand as |x|^2 - 2xy + |y|^2."""
_STEPS = {
    "logsumexp": ("overflow", "sum(exp(x))", torch.exp),
    "log_softmax": ("underflow", "the softmax", torch.exp),
    **dict.fromkeys(("linalg_vector_norm", "linalg_norm", "norm"), ("overflow", "its squares", torch.square)),
}
"""The ops that a runtime may build from others, each with the value before its last step."""
PRECISION_CAUSES = frozenset(("narrow_accumulation", "accumulation_order", "cancellation", "overflow"))
"""Wrong results that a wider dtype mends."""
_ALIKE = 2.5
"""Two errors within this factor are of one size. Orders of one sum differ by about 2, and formats by 8."""
_BEYOND_FLOAT32 = 2e-5
"""No order of a float32 sum errs this much on ordinary data, so a larger error needs a second witness."""
_BEYOND_ROUNDING = 0.02
"""Forty float16 roundoffs. A norm that errs less has lost digits, and not overflowed."""

Explanation = tuple[str, str] | None


def explain(seen: Observation, actual: Tensor, exact: Tensor, found: Excess | str) -> Suspect:
    if isinstance(found, str):
        return Suspect(seen.node, "wrong_kernel", found, math.inf, wrong=True)
    error = measure(actual, exact).relative_l2
    by_pattern = _dropped, _truncated, _masked_row, _nan_handling, _integer_narrowing
    tests = *by_pattern, _large_scalar, _overflow_inside, _expanded, _accumulation, _cancellation, _unstable
    cause, why = next(filter(None, (test(seen, actual, exact) for test in tests)), ("wrong_kernel", ""))
    numbers = f"{found.over:,} of {found.elements:,} results are wrong, such as {found.worst}"
    return Suspect(seen.node, cause, f"{why}; {numbers}" if why else numbers, error, wrong=True)


def _dropped(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    for tensor in tensors_in(seen.args):
        if tensor.shape == actual.shape and tensor.dtype == actual.dtype and torch.equal(tensor, actual):
            return "graph_rewrite", "the op was removed: its result is its input"
    return None


def _truncated(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    text = truncation(actual, exact)
    return ("truncation", text) if text else None


def _masked_row(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    op, kind = seen.node.target, op_class(op_of(seen.node))
    if kind not in ("attention", "softmax") or not isinstance(op, OpOverload):
        return None
    given = named_arguments(op, seen.args, seen.kwargs)
    if kind == "softmax":
        empty = (given["self"] == -math.inf).all(given["dim"], keepdim=True)
    else:
        scores = torch.zeros(given["query"].shape[-2], given["key"].shape[-2], dtype=torch.float64)
        empty = (masked_scores(scores, given.get("attn_mask"), given["is_causal"]) < -1e4).all(
            -1, keepdim=True
        )
    empty = empty.expand(actual.shape)
    if (
        bool(empty.any())
        and measure(actual[~empty], exact[~empty]).relative_l2 < 64 * torch.finfo(actual.dtype).eps
    ):
        return "masked_row", "only rows that are fully masked differ"
    return None


def _nan_handling(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    count = sum(int(tensor.isnan().sum()) for tensor in tensors_in(seen.args))
    if count and not (exact.is_floating_point() and torch.equal(actual.isnan(), exact.isnan())):
        return "nan_handling", f"{count:,} of its inputs are NaN, and it treats them otherwise than PyTorch"
    return None


def _integer_narrowing(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    integers = [
        tensor
        for tensor in (*tensors_in(seen.args), exact)
        if format_of(tensor.dtype) is None and tensor.numel()
    ]
    largest = max((float(size_of(integer).max()) for integer in integers), default=0)
    if largest > 2**24:
        holder = "int32" if largest >= 2**31 else "float32"
        return "integer_narrowing", f"integers reach {largest:,.0f}, more than {holder} holds"
    return None


def _errs_alike(seen: Observation, actual: Tensor, exact: Tensor, settings: dict[str, Any]) -> float:
    """How far the simulated error is from the observed one in size, as a factor."""

    def adjust(call: OpCall) -> Arithmetic:
        changed = replace(call.how, **{"variance": "two_pass", **settings})
        return changed if op_class(str(call.op)) in SUMMING else call.how

    with Simulation(replace(device_for("pytorch-cuda"), flags=frozenset()), adjust=adjust):
        results = results_of(seen.node.target(*seen.args, **seen.kwargs))  # type: ignore[operator]
    simulated = next(
        (result for result in results if isinstance(result, Tensor) and result.shape == exact.shape), exact
    )
    # Every guess shares the last rounding, which would make a harmless one look like a small fault.
    rounded = exact.to(actual.dtype)
    ours, theirs = measure(simulated, rounded).relative_l2, measure(actual, rounded).relative_l2
    if actual.dtype.itemsize > 2 and theirs > _BEYOND_FLOAT32 and not _leaves_trace(actual, simulated, exact):
        return math.inf
    return 1.0 if ours == theirs else max(ours, theirs) / min(ours, theirs) if min(ours, theirs) else math.inf


def _leaves_trace(actual: Tensor, simulated: Tensor, exact: Tensor) -> bool:
    """In float32, many faults err as much as a narrow sum. That one errs the same way, or has few digits."""
    few_digits = any(
        torch.equal(actual.to(dtype).to(actual.dtype), actual) for dtype in (torch.half, torch.bfloat16)
    )
    return few_digits or measure(actual - exact, simulated - exact).cosine > 0.6


def _large_scalar(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    """A runtime may store a Python number in the tensor's dtype, where PyTorch keeps it wider."""
    if op_class(op_of(seen.node)) != "pointwise" or (form := format_of(actual.dtype)) is None:
        return None
    for value in seen.args:
        if isinstance(value, int | float) and form.max < abs(value) < math.inf:
            return "overflow", f"its constant {value:g} passes {form.name}'s {form.max:.6g}"
    return None


def _overflow_inside(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    """A norm whose squares overflow gives finite nonsense, so its result does not show the overflow."""
    if op_class(op_of(seen.node)) != "norm" or actual.dtype != torch.float16:
        return None
    values = tensors_in(seen.args)[0].double()
    largest = float(values.square().nan_to_num(0, 0, 0).sum(-1).max()) if values.numel() else 0
    if largest <= torch.finfo(actual.dtype).max or measure(actual, exact).relative_l2 < _BEYOND_ROUNDING:
        return None
    ways = ({"accumulate": "float16", "variance": value} for value in ("two_pass", "mean_of_squares"))
    if any(_errs_alike(seen, actual, exact, way) < _ALIKE for way in ways):
        return "overflow", f"it errs as if it summed its squares in float16, and they reach {largest:.4g}"
    return None


def _expanded(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    """Is the result infinite just where a step of the op's textbook formula leaves the dtype's range?"""
    name = family(op_of(seen.node))
    if name not in _STEPS or not actual.is_floating_point():
        return None
    cause, text, undo = _STEPS[name]
    step, blown = undo(exact).to(actual.dtype), actual.isinf() & exact.isfinite()
    if bool(blown.any()) and bool((step.isinf() | (step == 0))[blown].float().mean() > 0.9):
        return cause, f"it errs as if it held {text} in {name_of(actual.dtype)}"
    return None


def _accumulation(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    """Try the usual bad accumulators, and see whether one errs as much."""
    kind, dtype = op_class(op_of(seen.node)), name_of(actual.dtype)
    if kind not in SUMMING or not actual.is_floating_point() or _is_scaled(actual, exact, kind):
        return None
    narrow = [dtype] if dtype in HALVES else ["float16", "bfloat16"]
    slow = kind in ("matmul", "convolution", "attention") and exact.numel() > 1 << 16
    guesses: dict[tuple[str, str], dict[str, Any]] = {}
    if not slow:
        guesses["accumulation_order", "a float32 sum taken one term at a time"] = {"order": "sequential"}
    for name in narrow:
        for order in [None] if slow else ["sequential", None]:
            how = "taken one term at a time" if order else "taken in blocks"
            guesses["narrow_accumulation", f"a {name} sum {how}"] = {"accumulate": name, "order": order}
    if dtype == "float32" and kind in ("matmul", "convolution", "attention"):
        for mode in ("nearest", "truncate"):
            guesses["narrow_accumulation", f"a product of TF32 factors ({mode})"] = {
                "tf32": True,
                "tf32_rounding": mode,
            }
    if kind == "norm" or family(op_of(seen.node)).startswith(("var", "std")):
        guesses["cancellation", "a variance taken as E[x^2] - E[x]^2"] = {
            "variance": "mean_of_squares",
            "block": 1,
            "run": 256,
        }
    fits = {key: _errs_alike(seen, actual, exact, settings) for key, settings in guesses.items()}
    cause, text = best = min(fits, key=fits.__getitem__)
    return (cause, f"it errs as {text} does") if fits[best] < _ALIKE else None


def _is_scaled(actual: Tensor, exact: Tensor, kind: str | None) -> bool:
    """Rounding errors are noisy. A result that is the right one times a constant has another cause."""
    if exact.numel() < 8 or kind not in ("matmul", "convolution", "attention", "norm"):
        return False
    error = actual.double() - exact
    return abs(measure(error, exact).cosine) > 0.9 and bool((exact < 0).any())


def _cancellation(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    """Is the error one rounding of the squares that the op subtracts from each other?"""
    if family(op_of(seen.node)) not in _DISTANCES or not actual.is_floating_point():
        return None
    squares = max(float(size_of(tensor.double()).square().sum(-1).max()) for tensor in tensors_in(seen.args))
    power = 1 if family(op_of(seen.node)) == "mse_loss" else 2
    lost = float(size_of(actual.double() ** power - exact**power).max())
    if lost < 8 * torch.finfo(actual.dtype).eps * squares:
        left = float((exact**power).median())
        return "cancellation", f"squared lengths of up to {squares:.4g} cancel to about {left:.3g}"
    return None


def _unstable(seen: Observation, actual: Tensor, exact: Tensor) -> Explanation:
    if op_class(op_of(seen.node)) != "pointwise" or not actual.is_floating_point():
        return None
    blown = ~actual.isfinite() & exact.isfinite()
    inputs = [float(size_of(tensor).max()) for tensor in tensors_in(seen.args) if tensor.numel()]
    gap, eps = float(size_of(actual.double() - exact).max()), torch.finfo(actual.dtype).eps
    if gap <= 4 * eps * max(1.0, *inputs, 0.0) and not bool(blown.any()):
        return "unstable_lowering", f"its absolute error of {gap:.2g} is that of a formula that cancels"
    if bool(blown.any()) and measure(actual, exact).finite_relative_l2 < 8 * eps:
        largest = max(inputs, default=0)
        return "unstable_lowering", f"a step inside it overflows for inputs of up to {largest:.4g}"
    return None


def skipped_producer(
    seen: Observation, exact_op: ExactOp, earlier: dict[fx.Node, Observation]
) -> Suspect | None:
    """An op looks wrong if the one before it was removed. Then it is right on that op's own input."""
    for source, value in seen.inputs().items():
        for candidate in earlier[source].inputs().values() if source in earlier else ():
            if candidate.shape == value.shape and candidate.is_floating_point() == value.is_floating_point():
                found = check_op(seen, exact_op.with_input(value, candidate), fused=False)
                if not isinstance(found, str) and not found.over:
                    text = f"the op was removed: {op_of(seen.node)} gives the result for this op's input"
                    return Suspect(source, "graph_rewrite", text, 0.0, wrong=True)
    return None


def compiled_alone(seen: Observation, program: Program, runner: Runner) -> Observation | None:
    """The op on the same inputs, with no neighbours for the backend to combine it with."""
    node, parts = seen.node, parts_of(seen.node)
    run = runner.run(*program.piece([node, *parts], parts or [node], seen.inputs()))
    if isinstance(run, Stopped) or {type(output) for output in run.outputs} != {Tensor}:
        return None
    by_index = dict(zip((part.args[1] for part in parts), run.outputs, strict=False)) or {0: run.outputs[0]}
    return replace(seen, results=tuple(by_index.get(index) for index in range(len(info(node).dtypes))))
