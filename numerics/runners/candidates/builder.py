"""Candidates that the user's own code makes: `fn(model, args)`, a built callable, or a compiled model."""

import inspect
from collections.abc import Callable
from typing import Any

from numerics._support.errors import NumericsError
from numerics._support.torch_internals.dynamo import forget_compiles, wrapping_of
from numerics._support.user_code import load_attribute
from numerics.model.target import case_name
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.candidates.base import Candidate


class Builder(Candidate):
    """`file.py:fn`, which runs in a worker, or the function itself, which runs in this process."""

    wraps = can_move = takes_arguments = True

    def __init__(self, build: str | Callable[..., Any]) -> None:
        self._build, self.facts = build, Facts(isolated=isinstance(build, str))
        self.name = build if isinstance(build, str) else case_name(build)

    def load(self) -> None:
        if not callable(self._function()):
            raise NumericsError(f"candidate {self.name} is not a function. Write fn(model, args).")

    def _function(self) -> Any:
        return load_attribute(self._build) if isinstance(self._build, str) else self._build

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        build, sample = self._function(), request.target.sample
        parameters = inspect.signature(build).parameters
        keywords = {"kwargs": dict(sample.kwargs)} if "kwargs" in parameters else {}
        if keywords and parameters["kwargs"].kind == inspect.Parameter.VAR_KEYWORD:
            keywords = {}
        try:
            inspect.signature(build).bind(None, None, **keywords)
        except TypeError as error:
            raise NumericsError(
                f"candidate {self.name} cannot be called: {error}. Write fn(model, args)."
            ) from None
        built = build(request.target.model, sample.args, **keywords)
        if not callable(built):
            kind = type(built).__name__
            raise NumericsError(
                f"candidate {self.name} returned a {kind}. Return a callable with the model's signature."
            )
        return built


class GivenCallable(Candidate):
    """A callable that the caller holds. It runs in this process, and keeps whatever its calls do to it."""

    facts = Facts(isolated=False)
    can_move = takes_arguments = True

    def __init__(self, built: Callable[..., Any]) -> None:
        self._built, self.name = built, case_name(built)

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        if wrapping_of(self._built):
            forget_compiles()
        return self._built


class OwnCompile(Candidate):
    """A copy of it, compiled with the user's options. They may hold anything, so it runs in this process."""

    name = "torch.compile"
    facts = Facts(isolated=False)
    wraps = casts = keeps_compiles = can_move = True

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        model, wrapping = request.target.model, request.target.wrapping
        return wrapping(model) if wrapping else model
