"""Making a call into one that also gives gradients."""

from dataclasses import replace

from numerics._support.errors import TargetError
from numerics._support.tensors import is_inexact
from numerics.model.capture.eager import run_eagerly
from numerics.model.capture.flat import input_names
from numerics.model.capture.gradients import Gradients
from numerics.model.capture.parameters import parameters_of
from numerics.model.program.outputs import is_gradient, is_returned
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Target


def with_gradients(target: Target, seed: int) -> Target:
    """For each floating input and each parameter that is not frozen. If all are, they all count."""
    if isinstance(target.model, SavedGraph):
        raise TargetError(f"{target.model.name} has no backward. Give the PyTorch model to judge gradients.")
    held = parameters_of(target.runnable().model)
    names = tuple(name for name, parameter in held.items() if parameter.requires_grad) or tuple(held)
    inputs = {
        name
        for name, tensor in zip(input_names(target), target.sample.tensors, strict=True)
        if is_inexact(tensor)
    }

    def without(fixed: set[str]) -> Target:
        return replace(target, gradients=Gradients(seed, names, fixed_inputs=frozenset(fixed)))

    def runs(other: Target) -> bool:
        try:
            return bool(run_eagerly(other, seed))
        except TargetError:
            return False

    try:
        found, run = without(set()), run_eagerly(without(set()), seed)
    except TargetError as error:
        found = without({name for name in inputs if not runs(without(inputs - {name}))})
        if not runs(found):
            run_eagerly(target, seed)  # A forward that raises has its own message.
            cause = str(error).partition("): ")[2].rpartition(" Check")[0]
            raise TargetError(
                f"the model cannot be differentiated: {cause} Leave out --gradients."
            ) from error
        run = run_eagerly(found, seed)
    if not any(map(is_gradient, run.outputs)):
        raise TargetError(
            "no result of the model has a gradient. Return a floating result, computed outside no_grad and "
            "inference_mode, or leave out --gradients."
        )
    assert found.gradients is not None
    floating = (name for name, output in run.outputs.items() if is_returned(name) and is_inexact(output))
    return replace(found, gradients=replace(found.gradients, outputs=tuple(floating)))
