"""Integer kernels, spelled out as the float ops that they stand for, between Q and DQ nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from numerics.onnx.ops.quantize import bnb_weight, dequantized, n_bit_weight, spread_over
from numerics.onnx.ops.recurrent import lstm_weight
from numerics.onnx.quantised.constants import (
    DEQUANTISER,
    DEQUANTISERS,
    DYNAMIC,
    QUANTISER,
    QUANTISERS,
    ROUNDED,
    VIEWS,
    Constants,
)

SPELLED, KERNEL, INTEGERS = "numerics.spelled", "numerics.kernel", "numerics.integers"
"""In `meta`: a float op's former type, the kernel whose result a Q node rounds, and a weight's integers."""
MOVERS = frozenset({*VIEWS, "MaxPool", "Slice", "Split", "Expand", "Tile", "DepthToSpace"})
_ON_INTEGERS = MOVERS | {"Gather", "Resize", "Relu"}
_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_POINTWISE = {"QLinearAdd": 2, "QLinearMul": 2} | {f"QLinear{name}": 1 for name in _UNARY}
Given = list[Any]
Grids = dict[str, Sequence[str | None]]


class Speller:
    """Changes a model in place. Each value that stays keeps its name, and so does each kernel's node."""

    def __init__(self, model: ir.Model, grids: Grids) -> None:
        """`grids` is shared between the copies of one model. It names the scale of each op that has none."""
        self.constants, self._grids = Constants(model), grids
        self._values = ir.convenience.create_value_mapping(model.graph)
        self._made: list[ir.Node] = []
        self._forms: dict[str, Callable[[ir.Node, Given], None]] = {
            **dict.fromkeys(_POINTWISE, self._pointwise),
            **dict.fromkeys(_ON_INTEGERS, self._moved),
            **dict.fromkeys(("MatMulInteger", "ConvInteger"), self._integer_product),
            **dict.fromkeys(("QLinearMatMul", "QLinearConv"), self._linear_product),
            **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), self._product_to_float),
            "DynamicQuantizeLSTM": self._lstm,
            "QGemm": self._gemm,
            "QAttention": self._attention,
            "QLinearConcat": self._concat,
            **dict.fromkeys(("MatMulNBits", "MatMulBnb4"), self._n_bits),
            "GatherBlockQuantized": self._block_table,
        }

    def spell(self, node: ir.Node) -> None:
        """Later nodes must come first. One that has no other form is left as it is."""
        self._made = []
        if form := self._forms.get(node.op_type):
            form(node, [*node.inputs, *[None] * 9])

    def _node(self, kind: str, inputs: Given, name: str, outputs: int = 1, **options: Any) -> ir.Node:
        while inputs[-1] is None:
            inputs = inputs[:-1]
        node = ir.node(kind, inputs, name=name, num_outputs=outputs, **options)
        for index, value in enumerate(node.outputs):
            value.name = f"{name}_float_{index}"
        self._made.append(node)
        return node

    def _floats(self, x: ir.Value, scale: ir.Value, zero: ir.Value | None, axis: int = -1) -> ir.Value:
        if not all(item in self.constants for item in (x, scale, zero)):
            return self._node(DEQUANTISER, [x, scale, zero], f"{x.name}_to_{len(x.uses())}").outputs[0]
        whole = self.constants[x]
        scales, zeros = (
            None if item is None else spread_over(self.constants[item], whole, axis, 0)
            for item in (scale, zero)
        )
        assert scales is not None
        value = self._weight(x, dequantized(whole, scales, zeros))
        value.meta[INTEGERS] = whole
        return value

    def _weight(self, like: ir.Value, values: torch.Tensor) -> ir.Value:
        value = self.constants.add(f"{str(like.name).removesuffix('_quantized')}_float", values)
        value.meta[ROUNDED] = True
        return value

    def _bias(self, bias: ir.Value | None, *scales: ir.Value, factor: float = 1) -> ir.Value | None:
        if bias is None:
            return None
        first, second = (self.constants[scale].flatten() for scale in scales)
        return self._weight(bias, self.constants[bias] * (first * second * factor))

    def _replace(
        self,
        old: ir.Node,
        kind: str,
        inputs: Given,
        grid: Sequence[ir.Value | None] = (),
        bias: ir.Value | None = None,
        last: ir.Node | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        """`last` is the node whose results the new ones stand for, if that comes after `old`."""
        last, name = last or old, str(old.name)
        attributes = dict(old.attributes) if attributes is None else attributes
        domain = old.domain if kind == "Attention" else ""
        new = self._node(kind, inputs, name, len(last.outputs), attributes=attributes, domain=domain)
        new.metadata_props.update(old.metadata_props)
        new.doc_string, new.meta[SPELLED], old.name = old.doc_string, old.op_type, f"{name}_unused"
        results = list(new.outputs)
        if bias is not None:
            results[0] = self._node("Add", [results[0], bias], f"{name}_bias").outputs[0]
        for index in range(len(results) if kind == "Split" else 1) if grid and grid[0] is not None else ():
            rounding = self._node(QUANTISER, [results[index], *grid], f"{name}_result_{index}")
            rounding.meta[KERNEL], results[index] = name, rounding.outputs[0]
        assert last.graph is not None
        ir.convenience.replace_nodes_and_values(last.graph, last, [last], self._made, last.outputs, results)

    def _pointwise(self, node: ir.Node, given: Given) -> None:
        if node.attributes.get_int("channels_last"):
            return
        end = 3 * _POINTWISE[node.op_type]
        inputs = [self._floats(*given[start : start + 3]) for start in range(0, end, 3)]
        own = {
            key: attribute
            for key, attribute in node.attributes.items()
            if key not in ("opset", "channels_last")
        }
        self._replace(node, node.op_type[7:], inputs, given[end : end + 2], attributes=own)

    def _concat(self, node: ir.Node, given: Given) -> None:
        inputs = [self._floats(*given[start : start + 3]) for start in range(2, len(node.inputs), 3)]
        self._replace(node, "Concat", inputs, given[:2])

    def _moved(self, node: ir.Node, given: Given) -> None:
        """An op on integers whose scale, one for the whole tensor, is known from what dequantises them."""
        readers = [use.node for value in node.outputs for use in value.uses() if use.idx == 0]
        for reader in (value for value in readers if value.op_type in DEQUANTISERS):
            scale = reader.inputs[1]
            if scale and scale in self.constants and self.constants[scale].numel() == 1:
                self._grids.setdefault(str(node.name), [value and value.name for value in reader.inputs[1:]])
        names = self._grids.get(str(node.name), ())
        if len(names) == 2 and all(name in self._values for name in names):
            scale, zero = (self._values[str(name)] for name in names)
            inputs = [self._floats(given[0], scale, zero), *node.inputs[1:]]
            self._replace(node, node.op_type, inputs, (scale, zero))

    def _linear_product(self, node: ir.Node, given: Given) -> None:
        kind = node.op_type[7:]
        if given[8] is None or all(value in self.constants for value in (given[1], given[4], given[8])):
            inputs = [
                self._floats(given[0], given[1], given[2], -2),
                self._floats(given[3], given[4], given[5], -(kind == "MatMul")),
            ]
            self._replace(node, kind, [*inputs, self._bias(given[8], given[1], given[4])], given[6:8])

    def _gemm(self, node: ir.Node, given: Given) -> None:
        if given[6] is None or all(value in self.constants for value in (given[1], given[4], given[6])):
            weight = self._floats(given[3], given[4], given[5], 1 - node.attributes.get_int("transB", 0))
            bias = self._bias(given[6], given[1], given[4], factor=node.attributes.get_float("alpha", 1.0))
            self._replace(node, "Gemm", [self._floats(*given[:3]), weight, bias], given[7:9])

    def _product_to_float(self, node: ir.Node, given: Given) -> None:
        if node.op_type == "DynamicQuantizeMatMul":
            a, scale, zero = self._node(DYNAMIC, given[:1], f"{node.name}_input", 3).outputs
            given = [a, given[1], scale, given[2], zero, *given[3:]]
        inputs = [self._floats(*given[0:6:2]), self._floats(*given[1:6:2])]
        self._replace(node, "MatMul", inputs, bias=given[6])

    def _attention(self, node: ir.Node, given: Given) -> None:
        x, weight = self._floats(given[0], given[3], given[6]), self._floats(given[1], given[4], given[7])
        self._replace(node, "Attention", [x, weight, given[2], given[5], given[8]])

    def _lstm(self, node: ir.Node, given: Given) -> None:
        """No Q node can stand for the rounding of its state, which is left out."""
        held = [(given[1], *given[8:10]), (given[2], *given[10:12])]
        if all(part in self.constants for parts in held for part in parts):
            w, r = (
                self._weight(parts[0], lstm_weight(*(self.constants[part] for part in parts)))
                for parts in held
            )
            w.meta[INTEGERS] = self.constants[given[1]].mT
            x = self._floats(*self._node(DYNAMIC, given[:1], f"{node.name}_input", 3).outputs)
            self._replace(node, "LSTM", [x, w, r, *given[3:8]])

    def _n_bits(self, node: ir.Node, given: Given) -> None:
        if all(value in self.constants for value in given[1:5]):
            held: Any = [None if value is None else self.constants[value] for value in given[1:5]]
            options = {key: attribute.value for key, attribute in node.attributes.items()}
            is_bnb = node.op_type == "MatMulBnb4"
            rows = bnb_weight(*held[:2], **options) if is_bnb else n_bit_weight(*held, **options)
            weight = self._weight(given[1], rows.T)
            self._replace(node, "MatMul", [given[0], weight], bias=given[5], attributes={})

    def _block_table(self, node: ir.Node, given: Given) -> None:
        if all(value in self.constants for value in (given[0], *given[2:4])):
            data, *rest = (
                None if value is None else self.constants[value] for value in (given[0], *given[2:4])
            )
            assert data is not None
            (table,) = self.constants.evaluator.node(node, [data, torch.arange(len(data)), *rest])
            self._replace(node, "Gather", [self._weight(given[0], table), given[1]], attributes={})

    def _integer_product(self, node: ir.Node, given: Given) -> None:
        """Its sum is cast, and then multiplied by the two scales or by their product."""
        last, factors = _only_reader(node, "Cast"), list[Any]()
        while last and len(factors) < 2 and (following := _only_reader(last, "Mul")):
            other = next(value for value in following.inputs if value is not last.outputs[0])
            maker, last = other and other.producer(), following
            factors += maker.inputs if maker and maker.op_type == "Mul" else [other]
        source = given[0].producer()
        own = source and source.op_type in QUANTISERS
        scale = (source.inputs if source.op_type == QUANTISER else source.outputs)[1] if own else None
        if scale and len(factors) == 1 and all(value in self.constants for value in (scale, *factors)):
            rest = self.constants[factors[0]] / self.constants[scale]
            factors = [scale, self.constants.add(f"{node.name}_scale", rest)]
        if len(factors) == 2 and scale in factors:
            kind = node.op_type.removesuffix("Integer")
            weight = self._floats(given[1], factors[factors[0] is scale], given[3], axis=-(kind == "MatMul"))
            self._replace(node, kind, [self._floats(given[0], scale, given[2]), weight], last=last)


def _only_reader(node: ir.Node, kind: str) -> ir.Node | None:
    readers = node.outputs[0].consumers()
    is_only = len(readers) == 1 and readers[0].op_type == kind and not node.outputs[0].is_graph_output()
    return readers[0] if is_only else None
