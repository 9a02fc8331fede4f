"""The graphs of a PyTorch model."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from numerics._support.formats.precision import Precision
from numerics.comparison.targets import given_target
from numerics.linting.readers.exported import read_exported, read_program
from numerics.linting.readers.torchscript import is_script, read_script
from numerics.linting.view import Graph
from numerics.model.capture.capture import CaptureError
from numerics.model.program.program import Program
from numerics.model.source import Source, open_source
from numerics.model.target import Target
from numerics.model.watching.components import WatchedProgram
from numerics.policy.lookup import Policy


def call_of(model: Any, args: Any, kwargs: Any, seed: int) -> Target | WatchedProgram:
    """A TorchScript graph cannot be called, and the linter does not need to."""
    if isinstance(model, torch.Graph):
        return replace(Target.checked(torch.nn.Identity(), args, kwargs), model=model)
    return given_target(model, args, kwargs, seed)


class ModelGraphs:
    """Captures the model once, and again only where a backend has `apply` rules of its own."""

    def __init__(self, target: Target, dtype: str | None, policy: Policy, seed: int) -> None:
        self._call, self._dtype, self._policy, self._seed = target, dtype, policy, seed
        self._graphs: dict[Program | None, Graph] = {}
        self._programs: dict[str | None, Program] = {}
        self.rejection: str | None = None
        """Why torch.export refused the model, whose graph is then that of one run."""

    @functools.cached_property
    def source(self) -> Source:
        source = open_source(self._call, Precision(self._dtype), self._seed, run=False)
        self.rejection = source.rejection
        return source

    def program(self, backend: str | None) -> Program:
        """Raises `CaptureError` where there is none."""
        if is_script(self._call.model):
            raise CaptureError("a TorchScript module cannot be lowered. Lint the model that it was made from")
        if backend not in self._programs:
            self._programs[backend] = self.source.rewritten(self._policy, backend).program
        return self._programs[backend]

    def graph(self, backend: str | None) -> Graph:
        target, model = self._call, self._call.model
        # An exported program is read as it is where it can be, which keeps the bounds of its dynamic sizes.
        as_it_is = isinstance(model, ExportedProgram) and not (self._dtype or self._policy.has("apply"))
        key = None if as_it_is or is_script(model) else self.program(backend)
        if key not in self._graphs:
            if key is not None:
                self._graphs[key] = read_program(
                    key, key.feed(self.source.target.sample), self.source.original
                )
            elif as_it_is:
                self._graphs[key] = read_exported(model, (target.sample.args, target.sample.kwargs))
            else:
                self._graphs[key] = read_script(model, target.sample.args, target.sample.kwargs, self._dtype)
        return self._graphs[key]
