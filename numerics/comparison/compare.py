"""`compare`: a model on several backends, each against the float64 truth."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from numerics.comparison.calls import HELD_CALLS, Turns
from numerics.comparison.caveats import other_dtypes, unclassified, warnings_for
from numerics.comparison.one_call import blank_result
from numerics.comparison.reference import NoReferenceError
from numerics.comparison.request import Request
from numerics.comparison.samples import Samples, given_samples
from numerics.comparison.tally import Judged, check_turns
from numerics.comparison.targets import given_call
from numerics.model.saved_graph import SavedGraph
from numerics.model.target import Call, case_name
from numerics.policy.load import PolicyLike
from numerics.reference.judge.records import INCONCLUSIVE, Comparison, worst_verdict
from numerics.reference.wide_weights import keeping_wide_weights
from numerics.runners.backends.registry import BackendLike


def compare(
    model: Any,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: BackendLike | Iterable[BackendLike] | None = None,
    dtype: object = None,
    policy: PolicyLike = None,
    per_op: bool = False,
    case: str | None = None,
    seed: int | None = None,
    timeout: float | None = None,
    candidate: Any = None,
    build: Callable[..., Any] | str | None = None,
    samples: Any = None,
    metrics: Iterable[str] | str | None = None,
    autocast: object = None,
    device: object = None,
    gradients: bool = False,
) -> Comparison:
    """Run `model(*args, **kwargs)` on each backend, and judge it against the float64 truth.

    `model` is a module, a function, an exported program or the path of an ONNX file. `dtype` casts a copy
    of it and of its floating inputs.
    `per_op` also judges every op on the backend's own inputs to it. `timeout` is
    in seconds, for each stage of a backend. What is left out comes from `[tool.numerics]`.

    `autocast` calls the model under `torch.autocast` at that dtype, as does an autocast that is active here.
    `device="cuda"` runs `torch.compile`, your own backend and a builder on the GPU.
    `gradients` also judges the gradient of each parameter and floating input, for seeded cotangents.

    `candidate` is something built that is held against the model: a callable, a file, or a list of them.
    `build(model, args)` makes one from a copy of the model. `samples` are calls in order, in place of
    `args`, each a tuple of arguments or a dict of keywords. `metrics` are such as `top1>=0.99`.

    Bad input raises `NumericsError`. A backend that fails to run gives an inconclusive result.
    """
    request = Request.of(
        backends,
        dtype,
        policy,
        seed,
        timeout,
        candidate=candidate,
        build=build,
        metrics=metrics,
        autocast=autocast,
        device=device,
        gradients=gradients,
    )
    return run_comparison(
        given_call(model, args, kwargs), request, case or case_name(model), per_op, samples=samples
    )


def run_comparison(
    call: Call,
    request: Request,
    case: str,
    per_op: bool = False,
    visit: Callable[[Turns, Sequence[Judged]], None] | None = None,
    samples: Any = None,
    make_file: Callable[[Turns], SavedGraph] | None = None,
) -> Comparison:
    """`visit` may put the calls and each backend's runs to further use. `make_file` gives the candidate."""
    comparison = Comparison(case, request.policy.name, request.seed, INCONCLUSIVE, ())
    with request.working(), contextlib.ExitStack() as stack:
        spooled = (
            None
            if samples is None
            else stack.enter_context(Samples(given_samples(samples, call, case, request.seed)))
        )
        if spooled and len(spooled) > 1:
            stack.enter_context(keeping_wide_weights())
        call = request.made(replace(call, sample=spooled[0]) if spooled else call)
        request = request.with_own_compile() if call.wrapping and not make_file else request
        request = request.following(call)
        try:
            turns = Turns(call, spooled, request)
        except NoReferenceError as error:
            dtype = call.autocast or request.precision.dtype or call.dtype()
            results = tuple(error.result(blank_result(case, each, dtype)) for each in request.executors)
            return replace(comparison, results=results, warnings=warnings_for(call, request, None))
        eager = turns.first.source.eager
        if make_file:
            request = request.with_file(make_file(turns))
        if eager and eager.has_compiled_parts:
            request = request.with_own_compile().following(call)
        is_quantised = any(each.candidate and each.candidate.is_quantised for each in request.executors)
        if visit and is_quantised and len(turns) <= HELD_CALLS:  # Its diagnosis makes them all again.
            turns = turns.only(range(len(turns)))
        judged, pairs = check_turns(turns, request.executors, case, per_op, request.metrics)
        comparison = replace(
            comparison,
            verdict=worst_verdict(each.result.verdict for each in judged),
            results=tuple(each.result for each in judged),
            pairs=pairs,
            unclassified=unclassified(turns.first.source.original, request.policy),
            warnings=(*warnings_for(call, request, turns.first), *other_dtypes(judged, request)),
        )
        if visit:
            visit(turns, judged)
        return comparison
