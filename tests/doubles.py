"""Backends with planted faults, and helpers to make more."""

import ctypes
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import fx

from numerics._support.formats.precision import Precision
from numerics.model.capture.capture import capture
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.runners.backends import mlir_lowering
from numerics.runners.backends.base import Job
from numerics.runners.backends.registry import find_backend

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples" / "models.py"


def named(function):
    """The backend name of one of this file's functions."""
    return f"{__file__}:{function.__name__}"


def require(backend):
    if reason := find_backend(backend).unavailable():
        pytest.skip(reason)


def require_download(target):
    """Skip where the hub does not serve the model. Our own loader has no say in that."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(target.removeprefix("hf:"), "config.json")
    except (OSError, hub.errors.EntryNotFoundError) as error:
        pytest.skip(f"{target} cannot be downloaded: {error}")


def job_of(model, *inputs, dtype=None, serves=(), varying=()):
    """What a backend is asked to build for the model."""
    program = capture(Target(model, Sample(inputs), varying=varying), Precision(dtype))
    return Job(program, program.feed(Sample(inputs)), serves=[Sample(each) for each in serves])


def run_job(runner, job, sample=None):
    with runner.open(job.program, job.example, job.serves) as session:
        return session.run(sample or job.example)


def in_this_process(monkeypatch, kind, isolated=False):
    monkeypatch.setattr(kind, "facts", replace(kind.facts, isolated=isolated))


def honest(module, inputs):
    return module


def changing_outputs(change):
    """A backend that is right until `change` gets the list of its outputs."""
    return lambda module, inputs: lambda *args: change(list(module(*args)))


def answering(*outputs):
    """A backend that gives these outputs for the inputs that it was built on, and is right on any other."""

    def backend(module, examples):
        return lambda *args: list(outputs) if all(map(torch.equal, args, examples)) else module(*args)

    return backend


def miscompiling(op, change, module=None):
    """A backend in which `op` gives `change(right result, *args)`, in one module or in all.

    `change` may also be a dict with one for each module.
    """
    changes = change if isinstance(change, dict) else {module: change}

    def backend(graph_module, inputs):
        class Wrong(fx.Interpreter):
            def run_node(self, node):
                result = super().run_node(node)
                paths = [None, *(path for path, _ in node.meta.get("nn_module_stack", {}).values())]
                wrong = changes.get(None) or changes.get(paths[-1])
                if wrong and str(node.target).startswith(op + "."):
                    return wrong(result, *self.fetch_args_kwargs_from_env(node)[0])
                return result

        return Wrong(graph_module).run

    return backend


def secretly_wide(module, inputs):
    wide = module.float()
    return lambda *args: [each.half() for each in wide(*(arg.float() for arg in args))]


def raises(module, inputs):
    raise NotImplementedError("no converter for [bold]aten.mean[/bold]")


def aborts(module, inputs):
    print("about to give up", file=sys.stderr)
    os.abort()


def spins(module, inputs):
    with mlir_lowering._time_limited(0.05):
        while True:
            pass


def exits(module, inputs):
    sys.exit(0)


def crashes_running(module, inputs):
    return lambda *args: ctypes.string_at(0)


def hangs(module, inputs):
    if folder := os.environ.get("HANG_NOTICE"):
        Path(folder).write_text(str(os.getpid()))
    time.sleep(600)


def returns_nothing(module, inputs):
    return None


def reports_process(module, inputs):
    print("log noise")
    telemetry = int(os.environ["ORT_DISABLE_TELEMETRY"]) + int(os.environ["OPENVINO_TELEMETRY_OPTOUT"])
    return lambda *args: [torch.tensor([os.getpid(), telemetry])]


def checks_contract(module, inputs):
    assert isinstance(module, fx.GraphModule)
    assert [tuple(each.shape) for each in inputs] == [(2, 3), (3,)]
    (linear,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert linear.meta["val"].shape == (2, 3)
    return module


@torch.library.custom_op("doubles::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


@cube.register_fake
def _(x):
    return torch.empty_like(x)


def probed(cli, backend, *options):
    rows = cli("probe", "--backend", backend, *options).json["probes"]
    return {(row["op"], row["dtype"]): row for row in rows}
