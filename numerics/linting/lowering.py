"""What a backend lowers a program to. The compilers run in a worker, as they do for `compare`."""

import functools
from dataclasses import replace

from numerics._support.torch_internals.decompositions import inductor_decomposed
from numerics._support.worker_process import scratch_folder
from numerics.linting.readers.exported import body_prefix, read_exported
from numerics.linting.view import NOWHERE, Graph, Place
from numerics.model.program.nodes import info, is_op, op_of
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.model.runs import Stopped
from numerics.runners.backends.base import Job, is_importable
from numerics.runners.backends.mlir_lowering import lower
from numerics.runners.backends.onnx_export import export_onnx
from numerics.runners.backends.options import RuntimeFlags
from numerics.runners.sessions.isolated import Remote, warm
from numerics.runners.sessions.stages import answer

_WORKER = "lint"
_TAG = "<node>"
_NEEDS = {"inductor": (), "onnx": ("onnx", "onnxscript"), "mlir": ("torch_mlir",)}


def _lower(form: str, job: Job) -> Graph:
    if form == "inductor":
        return read_exported(inductor_decomposed(job.exported()), weights=False)
    if form == "mlir":
        from numerics.linting.readers.mlir_module import read_lowered

        return read_lowered(lower(job))
    from numerics.linting.readers.onnx_model import read_onnx

    with scratch_folder() as folder:
        return read_onnx(export_onnx(job, folder))


def warm_lowering() -> None:
    warm(_WORKER)


def lowered(program: Program, sample: Sample, form: str, seed: int, timeout: float) -> Graph | str:
    """The lowered graph, with each node at the place of the op that it came from. Or why there is none."""
    if missing := [name for name in _NEEDS[form] if not is_importable(name)]:
        extra = "onnx" if form == "onnx" else "cpu-backends"
        return f'{", ".join(missing)} not installed; pip install "torch-numerics[{extra}]"'
    places: list[Place] = []
    job = Job(_tagged(program, places), sample, RuntimeFlags(seed=seed))
    with Remote(_WORKER, job, timeout) as remote:
        graph: Graph | Stopped = remote.call(answer, job, functools.partial(_lower, form), None)
        remote.worker.forget()
    if isinstance(graph, Stopped):
        return graph.reason
    for node in graph.nodes:
        node.place = places[node.place.line - 1] if node.place.file == _TAG and node.place.line else NOWHERE
    return graph


def _tagged(program: Program, places: list[Place], prefix: str = "") -> Program:
    """The program with each op's number in `places` as its source line, the one thing that lowerings keep."""
    (tagged, copies), weights = program.copy(), Weights(program.weights)
    for node in filter(is_op, program.nodes):
        known, name = info(node), prefix + node.name
        places.append(Place(known.module, known.file, known.line, op_of(node), known.occurrence, name))
        copies[node].meta["stack_trace"] = f'File "{_TAG}", line {len(places)}, in forward\n    {name}'
        held = (str(source.target) for source in node.all_input_nodes if source.op == "get_attr")
        for index, body in enumerate(text for text in held if isinstance(weights[text], Program)):
            weights[body] = _tagged(weights[body], places, body_prefix(name, index))
    return replace(tagged, weights=weights)
