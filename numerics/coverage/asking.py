"""Putting a question to a backend's compiler, in the worker that guards against its crashes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from numerics._errors import MEMORY_REMEDY
from numerics.backends.base import Backend, Compiled, Options
from numerics.backends.execution import Executor
from numerics.backends.stages import Ran, Stopped
from numerics.coverage.surveys import NoAnswerError, UnavailableError
from numerics.program.graph import Program

Question = Callable[[Any, Program, Options], object]
"""A module-level function of the loaded backend, which is called in place of its `compile`."""


class _Asked(Backend):
    def __init__(self, backend: Backend, question: Question) -> None:
        self.backend, self.question = backend, question
        self.name, self.isolated = backend.name, backend.isolated

    def unavailable(self) -> str | None:
        return self.backend.unavailable()

    def load(self) -> None:
        self.backend.load()

    def compile(self, program: Program, options: Options) -> Compiled:
        return Compiled(lambda *inputs: (), details={"answer": self.question(self.backend, program, options)})


def ask(executor: Executor, program: Program, question: Question | None = None) -> Ran | Stopped:
    """The answer, as the detail `answer`, or what it raised. With no question, the program is run."""
    backend = _Asked(executor.backend, question) if question else executor.backend
    outcome = replace(executor, backend=backend, progress=lambda step: None).run(program)
    if isinstance(outcome, Stopped):
        if outcome.stage == "load":
            raise UnavailableError(outcome.reason)
        if outcome.reason.startswith("no answer within") or MEMORY_REMEDY in outcome.reason:
            raise NoAnswerError(outcome.reason)  # The limit is the machine's, and not the backend's.
    return outcome
