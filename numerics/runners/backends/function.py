"""A function with the signature of a `torch.compile` backend: from a file, an entry point or the caller."""

import pkgutil
from collections.abc import Callable, Sequence
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any

import torch

from numerics._support.errors import NumericsError
from numerics._support.formats.floats import float_name
from numerics._support.tensors import copy_of, is_inexact, results_of
from numerics._support.torch_internals import annotate_values
from numerics._support.torch_internals.shapes import annotate_symbolic_values
from numerics._support.user_code import load_attribute
from numerics.model.capture.effects import owned_copy
from numerics.model.program.nodes import info
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.base import Backend, Compiled, Job
from numerics.runners.backends.options import RuntimeFlags

Compiler = Callable[..., Any]
REPRO = """\
def run(model, inputs):
    import importlib

    sys.path.append({folder!r})
    backend = importlib.import_module({module!r}).{name}
    exported = torch.export.export(model, inputs).module(check_guards=False)
    return backend(exported, list(inputs))(*inputs)"""


class Function(Backend):
    """A function that the caller holds. It cannot be sent to a worker, so it runs in this process."""

    facts = Facts(isolated=False)
    can_move = True

    def __init__(self, function: Compiler) -> None:
        self._function = function
        self.name = getattr(function, "__name__", type(function).__name__)

    def function(self) -> Compiler:
        return self._function

    def load(self) -> None:
        if not callable(self.function()):
            raise NumericsError(
                f"backend {self.name} is not a function. Write fn(graph_module, example_inputs)."
            )

    def compile(self, job: Job) -> Compiled:
        module = job.program.module_on(self.place) if self.is_on_cuda else job.program.module(copy_of)
        examples = [copy_of(tensor, device=self.place) for tensor in job.example.tensors]
        if job.serves:
            annotate_symbolic_values(module, examples, job.varying())
        else:
            annotate_values(module, examples)
        run = self.function()(module, examples)
        if not callable(run):
            raise TypeError(f"the backend returned a {type(run).__name__}, and must return a callable")
        ran_dtype = getattr(run, "ran_dtype", None)
        if ran_dtype is None or float_name(ran_dtype) != job.program.dtype:
            return Compiled(run, ran_dtype and float_name(ran_dtype))
        # It says what it computes in, so its ends may be wider, as those of most engines are.
        dtypes = [info(node).dtypes[0] for node in job.program.outputs]
        return Compiled(lambda *inputs: _as_declared(results_of(run(*inputs)), dtypes), job.program.dtype)


def _as_declared(outputs: Sequence[Any], dtypes: Sequence[torch.dtype | None]) -> list[Any]:
    floating = {index: dtype for index, dtype in enumerate(dtypes) if dtype and dtype.is_floating_point}
    copies = enumerate(map(owned_copy, outputs))
    return [
        value.to(floating[at]) if at in floating and is_inexact(value) else outputs[at]
        for at, value in copies
    ]


class Imported(Function):
    """`file.py:fn` or `package.module:fn`."""

    facts = Facts()

    def __init__(self, spec: str) -> None:
        self.name = self._spec = spec

    def repro_source(self, options: RuntimeFlags) -> str | None:
        location, _, name = self._spec.rpartition(":")
        path = Path(location).resolve()
        folder, module = (
            (path.parent, Path(location).stem) if path.suffix == ".py" else (Path.cwd(), location)
        )
        return REPRO.format(folder=str(folder), module=module, name=name)

    def function(self) -> Compiler:
        try:
            return load_attribute(self._spec)
        except NumericsError as error:
            # A backend whose own imports fail is missing, not misnamed.
            raise error.__cause__ or error from None


class Registered(Imported):
    """An entry point in the group `numerics.backends`."""

    def __init__(self, entry: EntryPoint) -> None:
        self.name, self._spec = entry.name, f"{entry.module}:{entry.attr}"
        self._versions = {entry.dist.name: entry.dist.version} if entry.dist else {}

    def versions(self) -> dict[str, str]:
        return self._versions

    def function(self) -> Compiler:
        return pkgutil.resolve_name(self._spec)
