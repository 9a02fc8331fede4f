"""What a backend lowers a program to. The compilers run in a worker, as they do for `compare`."""

from dataclasses import replace

from torch import fx

from numerics._torch.linting import inductor_decomposed
from numerics.backends.base import Backend, Compiled, Options, is_importable
from numerics.backends.host import scratch_folder
from numerics.backends.mlir_lowering import lower
from numerics.backends.onnx_export import export_onnx
from numerics.backends.pool import perform_isolated, warm
from numerics.backends.stages import Job, Stopped
from numerics.linting.readers.exported import body_prefix, read_exported
from numerics.linting.view import NOWHERE, Graph, Place
from numerics.program.graph import Program, info, is_op, op_of

_WORKER = "lint"
_TAG = "<node>"
_NEEDS = {"inductor": (), "onnx": ("onnx", "onnxscript"), "mlir": ("torch_mlir",)}


class _Lowering(Backend):
    """Stops where a compiler would start, and hands the graph back among its details."""

    name = _WORKER

    def __init__(self, form: str) -> None:
        self.form = form

    def compile(self, program: Program, options: Options) -> Compiled:
        return Compiled(lambda: (), details={"graph": self._lowered(program)})

    def _lowered(self, program: Program) -> Graph:
        if self.form == "inductor":
            return read_exported(inductor_decomposed(program.exported()), weights=False)
        if self.form == "mlir":
            from numerics.linting.readers.mlir_module import read_lowered

            return read_lowered(lower(program))
        from numerics.linting.readers.onnx_model import read_onnx

        with scratch_folder() as folder:
            return read_onnx(export_onnx(program, folder))


def warm_lowering() -> None:
    warm(_WORKER)


def lowered(program: Program, form: str, seed: int, timeout: float) -> Graph | str:
    """The lowered graph, with each node at the place of the op that it came from. Or why there is none."""
    if missing := [name for name in _NEEDS[form] if not is_importable(name)]:
        return f'{", ".join(missing)} not installed; pip install "torch-numerics[cpu-backends]"'
    places: list[Place] = []
    job = Job(_Lowering(form), _tagged(program, places), Options(seed=seed), ((),))
    outcome = perform_isolated(job, timeout, lambda _: None)
    if isinstance(outcome, Stopped):
        return outcome.reason
    graph: Graph = outcome.details["graph"]
    for node in graph.nodes:
        node.place = places[node.place.line - 1] if node.place.file == _TAG and node.place.line else NOWHERE
    return graph


def _tagged(program: Program, places: list[Place], prefix: str = "") -> Program:
    """Every lowering keeps a node's source line and little else, so that line is made to number the node."""
    graph, attributes = fx.Graph(), dict(program.attributes)
    graph.output(graph.graph_copy(program.graph, copies := dict[fx.Node, fx.Node]()))
    for node in filter(is_op, program.nodes):
        known, name = info(node), prefix + node.name
        places.append(Place(known.module, known.file, known.line, op_of(node), known.occurrence, name))
        copies[node].meta["stack_trace"] = f'File "{_TAG}", line {len(places)}, in forward\n    {name}'
        held = (str(each.target) for each in node.all_input_nodes if each.op == "get_attr")
        for index, body in enumerate(each for each in held if isinstance(attributes[each], Program)):
            attributes[body] = _tagged(attributes[body], places, body_prefix(name, index))
    return replace(program, graph=graph, attributes=attributes)
