"""Having a backend or a candidate decode as the torch model does."""

import warnings
from dataclasses import replace

from numerics._support.errors import NumericsError
from numerics._support.formats.precision import AS_IS
from numerics.comparison.callers import build_request, exclusions_for
from numerics.comparison.calls import Calls
from numerics.comparison.decoding.replies import Reply
from numerics.model.capture.copier import Copier
from numerics.model.decoding.prompts import NoDecodingError
from numerics.model.program.sample import Sample
from numerics.model.runs import Run, Stopped
from numerics.runners.backends.base import CallableBackend
from numerics.runners.backends.cpu import Cpu
from numerics.runners.backends.cuda import Cuda
from numerics.runners.backends.decoding import Decoder, Eager
from numerics.runners.candidates.pretrained import Pretrained
from numerics.runners.runner import Runner


def is_eager(runner: Runner) -> bool:
    return type(runner.backend) in (Cpu, Cuda)


def takes_a_cache(runner: Runner) -> bool:
    """Whether the runner is handed the model's own arguments, whatever they are."""
    backend = runner.backend
    if not isinstance(backend, CallableBackend):
        return is_eager(runner)
    is_own_code = backend.wraps or backend.takes_arguments or isinstance(backend, Pretrained)
    return is_own_code and (runner.is_black_box or not (runner.captured or runner.cache))


def decode_model(runner: Runner, calls: Calls, reply: Reply) -> Run | Stopped:
    """Its outputs are in `effects`. Raises `NoDecodingError` where what was built has no cache."""
    source, rewritten = reply.reference.source, reply.reference.prepared_for(runner).rewritten
    eager, backend = calls.first.source.eager, runner.backend
    assert eager
    backend = backend if isinstance(backend, CallableBackend) else Eager(backend, eager.only_reads)
    left = exclusions_for(node for node, action in rewritten.changed.items() if action == "eager")
    exclusions = replace(
        runner.exclusions,
        lines=runner.exclusions.lines | left.lines,
        modules=runner.exclusions.modules | left.modules,
    )
    runner = replace(runner.plain(), backend=Decoder(backend))
    request = build_request(runner, calls, rewritten.program, exclusions)
    target = replace(request.target, model=source.target.model, gradients=None)
    request = replace(request, target=target, is_quantised=False)
    sample = Sample((), {"prompt": reply.prompt, "tokens": reply.tokens})
    if backend.casts and set(rewritten.changed.values()) - {"eager"}:  # The graph's casts hold for one shape.
        from numerics.model.casts.patching.patch import patch  # It brings in Dynamo.

        try:
            with warnings.catch_warnings(action="ignore"):
                model = patch(target.model, runner.policy, dtype=source.dtype, backend=backend.name)
        except NumericsError as error:
            return Stopped("compile", f"the policy's casts cannot be put into the model: {error}")
        sample = Copier(request.precision, device=None).sample(sample)
        request = replace(request, target=replace(target, model=model), precision=AS_IS)
    with runner.open_callable(request, eager, request.target.model is calls.target.model) as session:
        run = session.run(sample)
    if isinstance(run, Run) and run.effects and (refusal := run.effects.outputs.get("output['refusal']")):
        raise NoDecodingError(refusal)
    return run
