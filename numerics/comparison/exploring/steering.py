"""Edits that steer the operand of one op to where that op is hard, by Newton's method on the inputs."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Generator, Tensor, fx

from numerics._support.errors import OpError, call_op
from numerics._support.files import package_data, read_toml
from numerics._support.formats.floats import FORMATS
from numerics.comparison.exploring.space import Edit, Space, Step
from numerics.comparison.exploring.values import in_turns
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import float_dtypes, info, is_op, op_of, origin_of
from numerics.model.program.program import Program, fed_by_inputs
from numerics.model.program.state import default_dtype
from numerics.policy.ops import families, family

_EXPONENTIAL = families(
    "exp exp2 expm1 sinh cosh tanh sigmoid silu softplus log_sigmoid log_sigmoid_forward mish elu celu selu "
    "gelu erfc softmax log_softmax logsumexp logaddexp logcumsumexp binary_cross_entropy_with_logits"
)
_SQUARING = families(
    "pow square hypot acosh asinh norm linalg_vector_norm var var_mean std layer_norm group_norm "
    "instance_norm rms_norm cosine_similarity cdist mse_loss"
)
_NEAR_ZERO = families("log log2 log10 log1p expm1 sqrt rsqrt reciprocal erf atanh asinh sinc xlogy")
_DIVIDING = families("div remainder fmod floor_divide atan2")
_PERIODIC = families("sin cos tan remainder fmod")
_NEAR_ONE = families("acos asin acosh atanh erfinv logit")
_ROUNDING = families("round floor ceil trunc frac")
_BOUNDED = families(
    "gt ge lt le eq ne clamp clip clamp_min clamp_max hardtanh threshold hardshrink softshrink"
)
_NODES, _STEPS = 3, 5
"""How many ops of one kind are steered, and how many steps each gets."""


def steering_edits(space: Space, dtype: str, backend: str) -> list[Edit]:
    """Ops that the suites list as failing on this backend come first."""
    program, known = space.program, _known_to_fail(backend)
    inputs = [program.placeholders[place] for place in space.places("real")]
    by_kind: dict[str, list[fx.Node]] = {}
    for node in filter(is_op, fed_by_inputs(program) if any(map(_is_real, inputs)) else ()):
        by_kind.setdefault(family(op_of(node)), []).append(node)
    lists = []
    for name in sorted(by_kind, key=lambda name: name not in known):
        nodes = by_kind[name][:: math.ceil(len(by_kind[name]) / _NODES)]
        edits = [[_steering(space, node, *goal) for goal in _goals(node, dtype)] for node in nodes]
        lists.append(list(in_turns(edits)))
    return list(in_turns(lists))


def _known_to_fail(backend: str) -> set[str]:
    files = (read_toml(path)[0] for path in (package_data("suites") / "known_failures").glob("*.toml"))
    entries = (entry for file in files if file["backend"] == backend for entry in file["known_failure"])
    cases = (entry["case"] for entry in entries if entry.get("verdict") == "fail")
    return {name.partition("/")[0] for case in cases for name in ([case] if isinstance(case, str) else case)}


def _goals(node: fx.Node, dtype: str) -> Iterator[tuple[fx.Node, float]]:
    """An operand, and a value of it at which kernels of the op go wrong."""
    name, operands = family(op_of(node)), [one for one in node.all_input_nodes if _is_real(one)]
    if not operands:
        return
    largest, goals = FORMATS[dtype].max, []
    if name in _EXPONENTIAL:
        goals += [sign * size for size in (89, 20, math.log(largest) + 1, 200) for sign in (1, -1)]
    if name in _SQUARING or (name == "mul" and node.args[0] is node.args[1]):
        goals += [1.1 * math.sqrt(largest), -1.1 * math.sqrt(largest)]
    goals += [1e-4, 1e-9, 1e-30] * (name in _NEAR_ZERO) + [3e4, 1e9] * (name in _PERIODIC)
    goals += [1 - 2e-7, 1 + 2e-7, 2e-7 - 1] * (name in _NEAR_ONE) + [2.5, -0.5, 3e9] * (name in _ROUNDING)
    if name in _BOUNDED:
        bounds = [bound for bound in node.args[1:] if type(bound) in (int, float)]
        goals += [float(bound) * factor for bound in bounds for factor in (1, 1.5) if math.isfinite(bound)]  # type: ignore[arg-type]
    yield from ((operands[0], goal) for goal in dict.fromkeys(goals) if goal)
    if name in _DIVIDING and node.args[1] in operands:
        yield from ((operands[-1], goal) for goal in (1e-6, 1e-20))


def _is_real(node: fx.Node) -> bool:
    dtypes = info(node).dtypes
    return bool(float_dtypes(node)) and not info(node).several and not (dtypes[0] and dtypes[0].is_complex)


def _steering(space: Space, node: fx.Node, operand: fx.Node, goal: float) -> Edit:
    def change(tensors: list[Tensor], goal: float, _: Generator) -> bool:
        with contextlib.suppress(OpError), torch.enable_grad(), default_dtype(space.program.default_dtype):
            return _steer(space.program, tensors, space.places("real"), operand, goal)
        return False

    name = family(op_of(node))
    place = origin_of(node).name or info(node).module
    what = "divisor" if name in _DIVIDING and operand is node.args[1] else "operand"
    return Edit(Step.STEER, f"the {what} of {name}{f' in {place}' * bool(place)}", "reaches {}", change, goal)


def _steer(
    program: Program, tensors: list[Tensor], places: Sequence[int], operand: fx.Node, goal: float
) -> bool:
    """Move the element that is nearest to the goal. Says whether it got near."""
    index, before = None, math.inf
    for step in range(_STEPS + 1):
        fed = [
            tensor.to(info(node).dtypes[0], copy=True)
            for tensor, node in zip(tensors, program.placeholders, strict=True)
        ]
        free = [fed[place].requires_grad_() for place in places]
        value = next(values[node] for node, values in Interpreter().steps(program, fed) if node is operand)
        if not (value.requires_grad and value.numel()):
            return False
        gaps = goal - value.detach().flatten().double()
        index = int(gaps.abs().nan_to_num(math.inf).argmin()) if index is None else index
        gap = float(gaps[index])
        if abs(gap) <= 1e-7 * abs(goal) or not abs(gap) < 0.9 * before or step == _STEPS:
            return abs(gap) <= abs(goal) / 2
        gradients = call_op(torch.autograd.grad, (value.flatten()[index], free), {"allow_unused": True})
        slopes = {
            at: one.cdouble() if one.is_complex() else one.double()
            for at, one in zip(places, gradients, strict=True)
            if one is not None
        }
        steepness = sum(float(slope.abs().square().sum()) for slope in slopes.values())
        if not 0 < steepness < math.inf:
            return False
        for place, slope in slopes.items():
            # In two steps, so that a goal far below the present value is not lost in the sum.
            moved = fed[place].detach().to(slope.dtype) - slope * (
                float(value.detach().flatten()[index]) / steepness
            )
            tensors[place] = moved + slope * (goal / steepness)
        before = abs(gap)
    return False
