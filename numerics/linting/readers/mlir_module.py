"""MLIR in the torch and linalg dialects, through Torch-MLIR's own parser."""

import functools
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.passmanager import PassManager

from numerics._support.errors import TargetError
from numerics._support.files import decode
from numerics.linting.readers.arrays import span_of_array
from numerics.linting.readers.aten import SCALAR_TYPES, add_op, add_result, kind_of
from numerics.linting.readers.builder import GraphBuilder, mark_total, nodes_in
from numerics.linting.readers.mlir_ops import ATEN, DIALECTS, summing_op
from numerics.linting.readers.mlir_values import array_of, place_of, resources_of, type_of
from numerics.linting.view import Graph, Node, Place, Shape, count_of

_BYTECODE = b"ML\xefR"
_SMALL_RESOURCE = 2**16
_MOST_NODES = 2_000_000
_CONSTANTS = ("arith.constant", "torch.vtensor.literal", "torch.tensor.literal")
_ATEN = ("torch.aten.", "torch.prim.", "torch.prims.")
_NO_ARITHMETIC = ("cf.assert", "torch.runtime.assert", "torch.bind_symbolic_shape", "memref.dealloc")
_PREDICATES = {2: "gt", 3: "ge", 4: "lt", 5: "le", 9: "gt", 10: "ge", 11: "lt", 12: "le"}
_ALLOCATIONS = ("tensor.empty", "memref.alloc", "memref.alloca", "torch.symbolic_int")


def read_mlir(path: Path) -> Graph:
    data = path.read_bytes()
    context = ir.Context()
    torch_dialect.register_dialect(context)
    context.allow_unregistered_dialects = True
    # Python cannot register tm_tensor, which linalg output uses. Running a pass that needs it loads it.
    loader = PassManager.parse("builtin.module(func.func(convert-torch-to-tmtensor))", context)
    loader.run(ir.Module.parse("", context).operation)
    try:
        module = ir.Module.parse(data if data.startswith(_BYTECODE) else decode(data), context)
    except (ir.MLIRError, ValueError) as error:
        cause = " ".join(str(error).replace('"-":', "line ").split())[:300]
        raise TargetError(
            f"{path} is not valid MLIR ({cause}). Give the torch or the linalg dialect."
        ) from None
    graph = _Reader(module, None, str(path)).read()
    if not graph.nodes:
        raise TargetError(f"{path} holds no function to lint. Check that it is the whole file.")
    return graph


def read_lowered(module: Any) -> Graph:
    """The large weights are passed over, since they are those of the model."""
    return _Reader(module, _SMALL_RESOURCE, None).read()


@functools.cache
def _argument_names(kind: Any) -> list[str]:
    """Those of the op's generated constructor: its results, then its operands."""
    parameters = inspect.signature(kind.__init__).parameters.values()
    return [
        parameter.name.rstrip("_")
        for parameter in parameters
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ][1:]


def _text(op: Any, name: str) -> str:
    return str(op.attributes[name]) if name in op.attributes else ""


class _Reader(GraphBuilder):
    def __init__(self, module: Any, limit: int | None, file: str | None) -> None:
        super().__init__()
        self._module, self._file = module, file
        self._resources = resources_of(module, limit)
        self._values: dict[Any, Any] = {}
        self._functions: dict[str, Any] = {}
        self._open: list[str] = []
        self._read: set[str] = set()
        self._loops: dict[int, int | None] | None = None
        """Inside a structured op, the extent of each of its loops."""
        self._shape: Shape | None = None

    def read(self) -> Graph:
        self._find_functions(self._module.operation)
        outputs = []
        for name, function in sorted(
            self._functions.items(), key=lambda entry: bool(_text(entry[1], "sym_visibility"))
        ):
            if name not in self._read and len(function.regions[0].blocks):
                ports = function.regions[0].blocks[0].arguments
                outputs.append(self._call(name, [self._leaf(port, "input") for port in ports]))
        return self.finish("mlir", outputs)

    def _find_functions(self, module: Any) -> None:
        for op in (operation.operation for operation in module.regions[0].blocks[0].operations):
            if op.name == "builtin.module":
                self._find_functions(op)
            elif op.name == "func.func":
                name = _text(op, "sym_name").strip('"')
                self._functions[name + "'" * len(self._functions) * (name in self._functions)] = op
            elif len(op.regions) or len(op.results):
                self._step(op)

    def _leaf(self, port: Any, kind: str) -> Node:
        dtype, shape, scalar = type_of(str(port.type))
        return self.add(Node("", kind, kind, [], dtype, shape, scalar=scalar and self._loops is None))

    def _call(self, name: str, arguments: Sequence[Any]) -> list[Any]:
        self._read.add(name)
        self._open.append(name)
        results = self._region(self._functions[name].regions[0], arguments)
        self._open.pop()
        return results

    def _region(self, region: Any, arguments: Sequence[Any] = ()) -> list[Any]:
        """What the region yields. Its first block is given `arguments`."""
        results: list[Any] = []
        for index, block in enumerate(region.blocks):
            given = () if index else arguments
            for place, port in enumerate(block.arguments):
                self._values[port] = given[place] if place < len(given) else self._leaf(port, "input")
            for op in (operation.operation for operation in block.operations):
                if op.name.endswith(("return", "yield", "condition")) and not len(op.results):
                    results += [self._values.get(operand) for operand in op.operands]
                else:
                    self._step(op)
        return results

    def _step(self, op: Any) -> None:
        if len(self.nodes) > _MOST_NODES:
            raise TargetError(
                f"{self._file} has over {_MOST_NODES:,} ops with its calls inlined. Lint it in parts."
            )
        if op.name not in _NO_ARITHMETIC:
            results = self._results(op, op.name, [self._values.get(operand) for operand in op.operands])
            self._values.update(zip(op.results, results, strict=False))

    def _blank(self, op: Any, name: str) -> Node:
        dtype, shape, scalar = type_of(str(op.results[0].type)) if len(op.results) else (None, None, False)
        place = place_of(str(op.location))
        if place.file == "-":  # The parser's name for the text that it was given.
            place = Place(None, self._file, place.line if self._file else None)
        if scalar and self._loops is not None:
            shape, scalar = self._shape, False
        return Node(f"op{len(self.nodes)}", name, name, [], dtype, shape, place, scalar=scalar)

    def _results(self, op: Any, name: str, operands: list[Any]) -> Sequence[Any]:
        if name.startswith("torch.constant."):
            return [self._torch_constant(op, name)]
        if name in ("torch.prim.ListConstruct", "torch.prim.TupleConstruct"):
            return [operands]
        if name in ("torch.prim.ListUnpack", "torch.prim.TupleUnpack") and isinstance(operands[0], list):
            return operands[0]
        if name == "torch.derefine":
            return operands
        node = self._blank(op, name)
        if name in _CONSTANTS:
            return [self._constant(node, _text(op, "value"))]
        if name == "func.call":
            callee = _text(op, "callee").removeprefix("@").strip('"')
            function = self._functions.get(callee) if callee not in self._open else None
            if function is not None and len(function.regions[0].blocks):
                return self._call(callee, operands)
        elif name in ("scf.if", "torch.prim.If"):
            arms = [self._region(region) for region in op.regions if len(region.blocks)]
            return self.either(name, arms, node.place) if len(op.results) else []
        elif name in ("scf.for", "torch.prim.Loop"):
            return self._loop(op, node, operands)
        elif name.startswith(("linalg.", "tm_tensor.scan", "tm_tensor.scatter")) and len(op.regions):
            return self._structured(op, node, operands)
        elif name == "linalg.index":
            count = (self._loops or {}).get(int(_text(op, "dim").partition(" ")[0]))
            end = self.literal(count) if count else self.add(Node("", name, "end", [], None, (), scalar=True))
            node.kind, node.shape, node.inputs = "arange", (count,), [self.literal(0), end, self.literal(1)]
            return [self.add(node)]
        if name.startswith(_ATEN) and name not in ATEN and not len(op.regions):
            node = self._aten(op, node, operands)
        else:
            self.add(self._plain(op, node, operands))
        if len(op.results) <= 1:
            return [node]
        return [
            add_result(self, node, at, *type_of(str(result.type))[:2]) for at, result in enumerate(op.results)
        ]

    def _torch_constant(self, op: Any, name: str) -> Any:
        text = _text(op, "value")
        if name.endswith((".str", ".device", ".none")):
            return text.strip('"') or None
        array = array_of(text, {})
        assert array is not None
        return float(array.item()) if text.endswith("f64") else int(array.item())

    def _constant(self, node: Node, attribute: str) -> Node:
        array = array_of(attribute, self._resources)
        node.kind, node.span = "constant", None if array is None else span_of_array(array)
        node.scalar = node.scalar or self._loops is not None
        if attribute.startswith("dense_resource") and array is None and self._file:
            node.unknown = "the file leaves out the values of its weights"
        return self.add(node)

    def _aten(self, op: Any, node: Node, operands: list[Any]) -> Node:
        node.aten = node.op.removeprefix("torch.")
        names = _argument_names(op.opview.__class__)[-len(operands) :] if operands else []
        given: dict[str, Any] = (
            dict(zip(names, operands, strict=True)) if len(names) == len(operands) else {"self": operands}
        )
        if isinstance(given.get("dtype"), int):
            given["dtype"] = SCALAR_TYPES.get(given["dtype"])
            node.dtype = node.dtype or given["dtype"]
        if node.dtype is None and not node.scalar and len(op.results):
            node.unknown = "the file does not give the dtype of this op's result"
        return add_op(self, node, given)

    def _plain(self, op: Any, node: Node, operands: list[Any]) -> Node:
        name, node.aten = node.op, ATEN.get(node.op, "")
        node.kind = kind_of(node.aten) if node.aten else name
        node.inputs = list(nodes_in(operands))
        if node.kind in ("view", "select", "softmax") or name == "tensor.pad":
            node.inputs = node.inputs[:1] or [self.literal(operands[0] or 0)]
        elif node.kind == "size":
            node.inputs = []
        elif name in _ALLOCATIONS:  # One allocation serves unrelated ops, and must not tie them together.
            node.inputs, node.dtype = [], None
        elif node.kind == "where" and len(node.inputs) == 3:
            _as_clamp(node)
        elif name.startswith("tensor.insert"):
            node.inputs = node.inputs[:2]
        elif name == "arith.cmpf":
            node.kind = _PREDICATES.get(int(_text(op, "predicate").partition(" ")[0]), name)
        if self._loops is not None and node.kind not in ("select", "size"):
            node.scalar = all(other.scalar for other in node.inputs)
        if name in ("tensor.pad", "tensor.generate"):
            node.kind, outer, self._loops = "join", self._loops, {}
            node.inputs = [*node.inputs[: name == "tensor.pad"], *nodes_in(self._region(op.regions[0]))]
            self._loops = outer
            return node
        for region in op.regions if node.kind not in ("sort", "topk") else ():
            node.inputs += nodes_in(self._region(region))
        if not (
            node.aten or name in _ALLOCATIONS or (name.partition(".")[0] in DIALECTS and not len(op.regions))
        ):
            called = _text(op, "name") or _text(op, "callee")
            node.unknown = f"the reader does not know {f'{name} {called}'.strip()}"
        return node

    def _loop(self, op: Any, node: Node, operands: list[Any]) -> list[Any]:
        fixed = 3 if node.op == "scf.for" else 2
        given = [self.carried(node.op, number) for number in (0, *operands[fixed:])]
        bounds: list[Any] = [
            operand.value if isinstance(operand, Node) else operand for operand in operands[:fixed]
        ]
        trips = (
            bounds[0]
            if fixed == 2
            else (bounds[1] - bounds[0]) / bounds[2]
            if all(bounds[1:]) and bounds[0] is not None
            else None
        )
        start = len(self.nodes)
        returned = self._region(op.regions[0], given)[3 - fixed :]
        for before, after in zip(given[1:], returned, strict=False):
            if isinstance(after, Node) and after.format and isinstance(before, Node):
                after.scalar = False  # A scalar loop over a tensor's elements is a reduction like any other.
        self.close_loop(start, given[1:], returned, int(trips) if trips else None)
        return returned

    def _structured(self, op: Any, node: Node, operands: list[Any]) -> list[Any]:
        """An op whose region computes one element. Each op in it stands for that op on whole tensors."""
        extents, reduced = _loops_of(op, operands)
        outer = self._loops, self._shape
        self._loops, self._shape = extents, node.shape
        count = len(op.results) or 1
        if node.op.startswith("tm_tensor."):  # Its region takes an element and the running total.
            totals = [self.carried(node.op, operands[-1])]
            returned = self._region(op.regions[0], [operands[0], *totals])[:1] * count
            totals *= count
        else:
            totals = [self.carried(node.op, operand) for operand in operands[-count:]]
            returned = self._region(op.regions[0], [*operands[:-count], *totals])
        self._loops, self._shape = outer
        results = []
        for port, total, value in zip(list(op.results) or [None], totals, returned, strict=False):
            if not isinstance(value, Node):
                continue
            if reduced is not None and value.kind in ("add", "mul") and total in value.inputs:
                _as_reduction(value, total, node, reduced)
            elif reduced is not None and value.kind == "where" and total in value.inputs:  # As in argmax.
                value.kind, value.inputs = "join", [other for other in value.inputs[1:] if other is not total]
            dtype, shape, _ = type_of(str(port.type)) if port is not None else (value.dtype, None, False)
            kind = "full" if value.scalar else "view"
            results.append(self.add(Node(node.name, node.op, kind, [value], dtype, shape, node.place)))
        return results


def _loops_of(op: Any, operands: list[Any]) -> tuple[dict[int, int | None], Shape | None]:
    """The extent of each loop, and those of the loops that reduce. None where nothing is reduced."""
    shapes = [operand.shape if isinstance(operand, Node) else None for operand in operands]
    if op.name != "linalg.generic":
        if summing_op(op.name, False) == "aten.mm" and shapes[0]:
            return {}, shapes[0][-1:]
        if op.name == "linalg.reduce" and (whole := count_of(shapes[0])) and (kept := count_of(shapes[-1])):
            return {}, (whole // kept,)
        return {}, (None,) if op.name == "linalg.reduce" or summing_op(op.name, False) != "aten.sum" else None
    extents: dict[int, int | None] = {}
    for results, shape in zip(re.findall(r"-> \((.*?)\)>", _text(op, "indexing_maps")), shapes, strict=False):
        for expression, size in zip(results.split(", "), shape or (), strict=False):
            if size and re.fullmatch(r"d\d+", expression):
                extents[int(expression[1:])] = size
    kinds = re.findall("parallel|reduction", _text(op, "iterator_types"))
    return extents, tuple(
        extents.get(index) for index, kind in enumerate(kinds) if kind == "reduction"
    ) or None


def _as_reduction(step: Node, total: Node, structured: Node, reduced: Shape) -> None:
    aten = summing_op(structured.op, step.kind == "mul")
    step.inputs = [node for node in step.inputs if node is not total] or step.inputs
    step.kind, step.op = kind_of(aten), structured.op
    mark_total(step, aten, count_of(reduced))


def _as_clamp(node: Node) -> None:
    """Torch-MLIR writes a clamp as a comparison, and a choice between its operands."""
    condition, chosen, other = node.inputs
    if condition.kind in _PREDICATES.values() and {chosen, other} == set(condition.inputs):
        takes_smaller = condition.kind.startswith("l") == (chosen is condition.inputs[0])
        node.kind = "minimum" if takes_smaller else "maximum"
        node.inputs = sorted((chosen, other), key=lambda source: source.scalar)
