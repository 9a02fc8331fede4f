"""The graphs of a PyTorch model."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from numerics.linting.readers.exported import read_exported, read_program
from numerics.linting.readers.torchscript import is_script, read_script
from numerics.linting.view import Graph
from numerics.policy.lookup import Policy
from numerics.program.capture import Call, CaptureError, run_eagerly
from numerics.program.graph import Program
from numerics.program.tracing import TracedCall
from numerics.rewriting.rules import Captures


def call_of(model: Any, args: Any, kwargs: Any) -> Call:
    """A TorchScript graph cannot be called, and the linter does not need to."""
    if isinstance(model, torch.Graph):
        return replace(Call.checked(torch.nn.Identity(), args, kwargs), model=model)
    return Call.checked(model, args, kwargs)


class Model:
    """Captures the model once, and again only where a backend has `apply` rules of its own."""

    def __init__(self, call: Call, dtype: str | None, policy: Policy, seed: int) -> None:
        self._call, self._dtype, self._policy, self._seed = call, dtype, policy, seed
        self._graphs: dict[Program | None, Graph] = {}
        self._programs: dict[str | None, Program] = {}
        self.rejection: str | None = None
        """Why torch.export refused the model, whose graph is then that of one run."""

    @functools.cached_property
    def _captures(self) -> Captures:
        try:
            return Captures(self._call, self._dtype, self._seed)
        except CaptureError as error:
            run_eagerly(self._call)  # This raises where the inputs are at fault, and not the exporter.
            self.rejection = str(error)
            call = self._call.runnable()
            return Captures(TracedCall(call.model, call.args, call.kwargs), self._dtype, self._seed)

    def program(self, backend: str | None) -> Program:
        """Raises `CaptureError` where there is none."""
        if is_script(self._call.model):
            raise CaptureError("a TorchScript module cannot be lowered. Lint the model that it was made from")
        if backend not in self._programs:
            self._programs[backend] = self._captures.rewritten(self._policy, backend).program
        return self._programs[backend]

    def graph(self, backend: str | None) -> Graph:
        call, model = self._call, self._call.model
        # An exported program is read as it is where it can be, which keeps the bounds of its dynamic sizes.
        as_it_is = isinstance(model, ExportedProgram) and not (self._dtype or self._policy.has("apply"))
        key = None if as_it_is or is_script(model) else self.program(backend)
        if key not in self._graphs:
            if key is not None:
                self._graphs[key] = read_program(key, self._captures.original)
            elif as_it_is:
                self._graphs[key] = read_exported(model, (call.args, call.kwargs))
            else:
                self._graphs[key] = read_script(model, call.args, call.kwargs, self._dtype)
        return self._graphs[key]
