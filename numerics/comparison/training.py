"""How each backend gives the gradients of a call."""

import contextlib
from dataclasses import replace

from numerics.comparison.calls import Turns
from numerics.comparison.reference import NoReferenceError
from numerics.model.runs import Stopped
from numerics.reference.judge.gradients import NO_BACKWARD
from numerics.runners.backends.simulated import Sim
from numerics.runners.backends.training import for_training
from numerics.runners.candidates.base import Candidate
from numerics.runners.runner import Executor

_RULES = (
    "the policy keeps ops in another dtype, which cannot be put into this backend's own backward. "
    "Give numerics.patch(model, policy) as a candidate, or use --backend cpu"
)
_NAMES_CUDA = "the model names CUDA, so only there can this backend run its backward. Add --device cuda"


def training(executor: Executor, turns: Turns) -> tuple[Executor, Stopped | None]:
    """The executor that runs the backend's own backward, or else why there is none.

    A simulation runs the traced ops, as does `cpu` where rules change them or the model names CUDA.
    """
    backend = executor.backend
    is_an_engine = isinstance(backend, Sim) and backend.device.policy.is_given_onnx
    if turns.call.gradients and (executor.candidate or is_an_engine):
        return executor, Stopped("compile", NO_BACKWARD)
    if not turns.call.gradients or isinstance(backend, Candidate) or backend.facts.basis != "measured":
        return executor, None
    with contextlib.suppress(NoReferenceError):
        rewritten = turns.first.prepared_for(executor)[0]
        if not (own := for_training(backend)):
            return executor, Stopped("compile", NO_BACKWARD)
        if set(rewritten.changed.values()) - {"eager"}:
            return executor, None if backend.facts.is_eager else Stopped("compile", _RULES)
        if (eager := turns.first.source.eager) and eager.met_cuda and not backend.is_on_cuda:
            return executor, None if backend.facts.is_eager else Stopped("compile", _NAMES_CUDA)
        return replace(executor, backend=own), None
    return executor, None
