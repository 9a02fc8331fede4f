"""What a shipped thing did, put in the order and the form of the program's outputs."""

import contextlib
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from numerics._support.errors import TargetError
from numerics._support.tensors import identical, is_inexact
from numerics.comparison.reference import Reference
from numerics.model.capture.eager import run_eagerly
from numerics.model.capture.effects import Effects
from numerics.model.program.nodes import info
from numerics.model.program.outputs import ValueKind, is_gradient, is_returned, is_state, kind_of, label_of
from numerics.model.program.program import Program
from numerics.model.runs import Run
from numerics.runners.backends.base import CallableBackend
from numerics.runners.candidates.matching import matched


def aligned(
    run: Run, reference: Reference, program: Program, backend: CallableBackend, gate: float = 1.0
) -> Run:
    """A compile of the model must give its structure and dtypes. A candidate's are matched and converted."""
    exact = backend.casts
    wanted = dict(zip(program.output_names, (info(node).dtypes[0] for node in program.outputs), strict=True))
    effects, truth = run.effects, reference.truth.outputs
    theirs = dict(effects.outputs) if effects else dict(zip(run.names or (), run.outputs, strict=True))
    numbers = {
        key: value for key, value in theirs.items() if key in wanted and type(value) in (bool, int, float)
    }
    theirs |= {key: torch.tensor(number, dtype=wanted[key]) for key, number in numbers.items()}
    tensors = {
        key: tensor for key, tensor in theirs.items() if isinstance(tensor, Tensor) and not _is_effect(key)
    }
    returned = [key for key in wanted if not _is_effect(key)]
    if exact:
        values = {key: theirs.get(key, "None") for key in wanted if not is_gradient(key)}
        values = {key: value if isinstance(value, Tensor) else str(value) for key, value in values.items()}
        surprises = [f"it returns {key}, which the model does not" for key in tensors if key not in wanted]
    elif not tensors:
        values, surprises = dict.fromkeys(returned, "None"), []
    else:
        own = {_bare(key): tensor for key, tensor in tensors.items()}
        nodes = {key: node.name for key, node in zip(program.output_names, program.outputs, strict=True)}
        ours = {key: truth[key].value.shape for key in returned}
        pairs = matched(
            ours, {key: tensor.shape for key, tensor in own.items()}, f"outputs of {backend.name}", nodes
        )
        values, surprises = {key: own[other] for key, other in pairs.items()}, []
    if effects:
        values |= _written(effects, reference, program, backend)
        surprises += _side_effects(effects, reference, wanted.keys(), exact)
    wrong, unjudged = _compare_numbers(theirs, reference, wanted.keys(), gate)
    surprises += wrong
    if not exact:
        values = {
            key: _converted(value, wanted[key], truth[key].value, run.digits) for key, value in values.items()
        }
    outputs = tuple(values.get(key) for key in wanted)
    return replace(
        run,
        outputs=outputs,
        side_effects=tuple(surprises),
        is_deployed=not exact,
        exposed=tensors,
        unjudged=unjudged,
    )


def _is_effect(name: str) -> bool:
    return not is_returned(name)


def _bare(name: str) -> str:
    """`logits` for `output['logits']`, which is how a dict's entry is named."""
    return match[1] if (match := re.fullmatch(r"output\['(.+)'\]", name)) else name


def _written(
    effects: Effects, reference: Reference, program: Program, backend: CallableBackend
) -> dict[str, Any]:
    """The value of all that the model writes to. A candidate may keep its state where it cannot be seen."""
    shown = {**effects.outputs, **effects.written}
    leaves = program.leaves(program.feed(reference.source.target.sample))
    untouched = {info(node).label: value for node, value in leaves.items()}
    found = {}
    for key in filter(_is_effect, program.output_names):
        if key in shown:
            found[key] = shown[key]
        elif not is_gradient(key) and (
            backend.casts
            or (backend.takes_arguments and kind_of(key) in (ValueKind.INPUT, ValueKind.ASSIGNED))
        ):
            found[key] = untouched.get(label_of(key), "None")
    return found


def _side_effects(
    effects: Effects, reference: Reference, judged: Collection[str], exact: bool
) -> Iterator[str]:
    """What the call did that the eager model does not, neither as it is nor after the cast."""
    source = reference.source
    assert source.eager is not None

    def unlike(eager: Effects) -> set[str]:
        changed = (*effects.written, *filter(_is_effect, effects.outputs))
        own = {*judged, *eager.written}
        # A candidate's weights are its own affair, but a compile's are the model's.
        foreign = (key for key in changed if key not in own and (exact or not is_state(key)))
        found = {f"it wrote to {key}, which the model only reads" for key in foreign}
        found |= {
            f"{first} shares its memory with {second}, and in eager PyTorch it does not"
            for first, second in effects.aliases - eager.aliases
            if first in eager.outputs
        }
        # A traced model's numbers may have been read from data, and are held to the gate.
        constants = () if source.rejection else (key for key in eager.outputs if key not in judged)
        pairs = ((key, effects.outputs.get(key, eager.outputs[key]), eager.outputs[key]) for key in constants)
        return found | {
            f"{key} is {ours!r}, and in eager PyTorch {theirs!r}"
            for key, ours, theirs in pairs
            if not _is_same_constant(ours, theirs)
        }

    found = unlike(source.eager.effects)
    if found and source.narrowed is not source.original:
        with contextlib.suppress(TargetError):
            found &= unlike(run_eagerly(source.target, source.seed, source.precision_on(None)).effects)
    yield from sorted(found)


def read_numbers(reference: Reference, judged: Collection[str]) -> dict[str, bool | int | float]:
    """The Python numbers that a traced model returns. They may come from its data, and are in no graph."""
    source = reference.source
    returned = source.eager.effects.outputs if source.eager and source.rejection else {}
    return {
        key: value
        for key, value in returned.items()
        if key not in judged and type(value) in (bool, int, float)
    }


def _compare_numbers(
    theirs: Mapping[str, Any], reference: Reference, judged: Collection[str], gate: float
) -> tuple[list[str], dict[str, str]]:
    """How such numbers are wrong, and why some could not be judged. A close decision may flip an integer."""
    wrong, unjudged = [], {}
    for key, expected in read_numbers(reference, judged).items():
        actual = (
            value.item() if isinstance(value := theirs.get(key), Tensor) and value.numel() == 1 else value
        )
        if not isinstance(actual, int | float):
            unjudged[key] = "is a number that it does not give"
        elif actual != expected and not (math.isnan(actual) and math.isnan(expected)):
            text = f"is {actual!r}, and in eager PyTorch {expected!r}"
            if not isinstance(expected, float) or math.isclose(actual, expected, rel_tol=0, abs_tol=gate):
                is_close = isinstance(expected, float) and math.isclose(actual, expected, rel_tol=gate)
                unjudged |= (
                    {} if is_close else {key: f"{text}. Return it as a tensor, so that its noise is known"}
                )
            elif not math.isclose(actual, expected, rel_tol=gate):
                wrong.append(f"{key} {text}")
    return wrong, unjudged


def _is_same_constant(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor) or isinstance(theirs, Tensor):
        return True
    return identical(ours, theirs) or (type(ours) is type(theirs) is float and math.isclose(ours, theirs))


def _converted(value: Any, dtype: torch.dtype | None, truth: Tensor, digits: int | None) -> Any:
    """The value in the program's dtype, where that keeps its meaning."""
    if not isinstance(value, Tensor) or dtype is None:
        return value
    if not (dtype.is_floating_point or dtype.is_complex):
        whole = value.to(dtype)
        return whole if torch.equal(whole.to(value.dtype), value) else value
    if digits and dtype.itemsize > 2 and value.shape == truth.shape:
        # Text has lost digits that the dtype holds, so it is read as the nearest value that prints so.
        half_step = (10 ** (value.double().abs().log10().floor() + 1 - digits) / 2).nan_to_num(0, 0, 0)
        value = value + (truth - value).nan_to_num(0, 0, 0).clamp(-half_step, half_step)
    return (
        value.to(dtype) if digits or (is_inexact(value) and value.is_complex() == dtype.is_complex) else value
    )
