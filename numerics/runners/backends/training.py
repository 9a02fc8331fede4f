"""Backends that take a graph, in the form in which they train: called as the model is, under autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from numerics._support.torch_internals.dynamo import outside_the_compile, with_recurrent_layers
from numerics.runners.backends.base import Backend, CallableBackend
from numerics.runners.backends.build_request import BuildRequest
from numerics.runners.backends.cpu import Cpu
from numerics.runners.backends.cuda import Cuda
from numerics.runners.backends.function import Function


class _TrainingBackend(CallableBackend):
    wraps = casts = True

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.name, self.facts, self.place = backend.name, backend.facts, backend.place

    def unavailable(self) -> str | None:
        return self.backend.unavailable()

    def load(self) -> None:
        self.backend.load()


class _EagerTraining(_TrainingBackend):
    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        return request.target.model


class _CompiledTraining(_TrainingBackend):
    """A function is the backend of `torch.compile`, and gets ATen graphs as it does without gradients."""

    def ship(self, request: BuildRequest) -> Callable[..., Any]:
        compiled = torch.compile(request.target.model, backend=self._compile, dynamic=False)

        def run(*args: Any, **kwargs: Any) -> Any:
            with with_recurrent_layers():
                return compiled(*args, **kwargs)

        return run

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Any:
        assert isinstance(self.backend, Function)
        if not list(module.children()):  # A trace would lose a custom backward, which is held in a child.
            with outside_the_compile():
                module = make_fx(module, tracing_mode="fake", pre_dispatch=True)(*inputs)
        return self.backend.function()(module, inputs)


def for_training(backend: Backend) -> CallableBackend | None:
    """None for a backend that has no backward of its own."""
    kinds = ((Cpu, _EagerTraining), (Cuda, _EagerTraining), (Function, _CompiledTraining))
    adapters = (adapter(backend) for kind, adapter in kinds if isinstance(backend, kind))
    return backend if isinstance(backend, CallableBackend) else next(adapters, None)
