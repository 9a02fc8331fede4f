"""Whether a runtime computes what a quantised graph says.

One value that lands on the other side of a rounding boundary moves all that follows, so the outputs alone
show little. The runtime is asked for each quantiser's result, and the graph is computed from one to the next.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from numerics._support.errors import is_out_of_memory, summarize
from numerics._support.tensors import identical
from numerics.model.quantised.records import SATURATION, WRONG_KERNEL, Audit, KernelFault, worst_first
from numerics.model.quantised.saturation import ORT_REMEDY, TIE, can_saturate, clamps_pairs, pair_evidence
from numerics.onnx.model import OnnxModel
from numerics.onnx.quantised.constants import (
    DEQUANTISER,
    DEQUANTISERS,
    DYNAMIC,
    QUANTISER,
    QUANTISERS,
)
from numerics.onnx.quantised.graph import QuantisedGraph
from numerics.onnx.quantised.runtime import Feeds, GraphFunction
from numerics.onnx.quantised.walk import PRODUCTS, SHOWN, QuantisedWalk, Seen

Opener = Callable[[OnnxModel, str | None], GraphFunction]
"""Gives the runtime on another graph, perhaps with one more of ONNX Runtime's session entries."""
_FACTOR = 3.0
_FLOOR = 1e-4
"""A relative L2 error below this is nothing beside that of any quantiser."""


class Auditor:
    """Audits the calls of one quantised graph on one runtime."""

    def __init__(
        self, graph: QuantisedGraph, opener: Opener | None, has_entries: bool = False, tf32: bool = False
    ) -> None:
        """With no `opener`, only the outputs are judged. `has_entries` is whether it is ONNX Runtime.

        `tf32` is whether the policy lets it compute products so.
        """
        self._graph, self._opener, self._has_entries = graph, opener, has_entries
        self._walk = QuantisedWalk(graph, tf32)
        self._runners: dict[str | None, GraphFunction] = {}
        self._note: str | None = None
        self._ours: dict[str, Seen] = {}

    def __call__(self, feeds: Feeds, outputs: Mapping[str, Any]) -> Audit:
        """`outputs` are what the file itself gave."""
        outputs = {name: output for name, output in outputs.items() if isinstance(output, Tensor)}
        shown = self._shown(feeds, None)
        used = self._used(feeds, shown, is_forced=True) if shown else {}
        if max(used.values(), default=0) <= 1 and not all(
            name in shown and _apart(output, shown[name]) <= _FLOOR for name, output in outputs.items()
        ):
            used |= self._used(feeds, outputs, is_forced=False)
            shown = {**shown, **outputs}
        kernel_faults = [
            self._departure(name, share, shown[name]) for name, share in used.items() if share > 1
        ]
        if any(fault.cause == SATURATION for fault in kernel_faults) and self._has_entries:
            kernel_faults = self._with_remedy(feeds, kernel_faults, outputs)
        most = max(used.values(), default=0.0)
        return Audit(self._graph.format, most, worst_first(kernel_faults), True, self._note)

    @cached_property
    def _showing(self) -> OnnxModel | None:
        """The file, with a further output for each quantiser. Its own DQ nodes stay free to be fused."""
        model = self._graph.model.ir.clone()
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        before = len(model.graph.outputs)
        for node in self._graph.spelled.graph:
            if node.op_type not in (QUANTISER, DYNAMIC) or node.outputs[0] in self._graph.constants:
                continue
            grid = node.inputs[1:] if node.op_type == QUANTISER else node.outputs[1:]
            names = [value.name for value in (node.outputs[0], *grid) if value]
            if all(name in values for name in names):
                given = [values[str(name)] for name in names]
                layout = {
                    key: attribute
                    for key, attribute in node.attributes.items()
                    if key in ("axis", "block_size")
                }
                shown = ir.node(DEQUANTISER, given, layout, domain=node.domain, name=f"{names[0]}{SHOWN}")
                (result,) = shown.outputs
                result.name, result.type = shown.name, ir.TensorType(given[1].dtype or ir.DataType.FLOAT)
                model.graph.append(shown)
                model.graph.outputs.append(result)
        return OnnxModel(model, self._graph.model.name) if len(model.graph.outputs) > before else None

    def _shown(self, feeds: Feeds, entry: str | None) -> dict[str, Any]:
        model = self._showing or (self._graph.model if entry else None)
        if self._opener is None or model is None:
            return {}
        try:
            if entry not in self._runners:
                self._runners[entry] = self._opener(model, entry)
            return self._runners[entry](feeds)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._opener = None
            self._note = (
                "the runtime would not show what its quantisers give, so only the outputs were held against "
                f"the quantised graph ({summarize(error, 120)})"
            )
            return {}

    def _used(self, feeds: Feeds, theirs: Mapping[str, Tensor], is_forced: bool) -> dict[str, float]:
        """Each value's share of its allowance. The noise is only worked out if one needs it."""
        forced = theirs if is_forced else {}
        plain = self._walk.values(feeds, forced)
        used = {name: _share(theirs[name], entry, []) for name, entry in plain.items() if name in theirs}
        if max(used.values(), default=0) > 1:
            exact = self._walk.values(feeds, forced, is_wide=True)
            others = [plain, *(self._walk.values(feeds, forced, nudge=value) for value in (1, -1))]
            noisy = {name: [other[name][0] for other in others] for name in used}
            used = {name: _share(theirs[name], exact[name], noisy[name]) for name in used}
        self._ours = plain
        return used

    def _departure(self, name: str, used: float, theirs: Tensor) -> KernelFault:
        graph, value = self._graph, name.removesuffix(SHOWN)
        maker = ir.convenience.create_value_mapping(graph.spelled.graph)[value].producer()
        assert maker is not None
        start = maker.inputs[0] and maker.inputs[0].producer() if maker.op_type in QUANTISERS else maker
        nodes = _segment(start or maker, crosses=not name.endswith(SHOWN))
        risky = [(node, whole) for node in nodes if (whole := graph.integers_of(node)) is not None]
        risky = [(item, whole) for item, whole in risky if clamps_pairs() and can_saturate(whole)]
        blamed = (
            risky[0][0]
            if risky
            else next((node for node in nodes if node.op_type in (*PRODUCTS, "LSTM")), nodes[0])
        )
        apart = _apart(theirs, self._ours[name][1])
        evidence = f"{value} is off what the quantised graph says by {apart:.3g} in relative L2"
        if risky:
            evidence += f": {pair_evidence(risky[0][1])}"
        return KernelFault(
            graph.described(str(blamed.name)), SATURATION if risky else WRONG_KERNEL, evidence, used
        )

    def _with_remedy(
        self, feeds: Feeds, found: list[KernelFault], outputs: Mapping[str, Any]
    ) -> list[KernelFault]:
        """The entry changes nothing but these sums, so it tells whether they are the cause."""
        shown = self._shown(feeds, ORT_REMEDY)
        if shown and max(self._used(feeds, shown, is_forced=True).values()) <= 1:
            return [replace(fault, remedy=ORT_REMEDY) for fault in found]
        if shown and all(identical(output, shown.get(name)) for name, output in outputs.items()):
            return [replace(e, cause=WRONG_KERNEL, evidence=e.evidence.partition(": ")[0]) for e in found]
        return found


def _share(theirs: Tensor, ours: Seen, noisy: Sequence[Tensor]) -> float:
    before, after, step = ours
    if theirs.shape != after.shape:
        return math.inf
    if step is None:
        noise = max((_apart(tensor, before) for tensor in noisy), default=0.0)
        return _apart(theirs, before) / (_FLOOR + _FACTOR * noise) if noise < math.inf else 0.0
    if not after.numel():
        return 0.0
    x = before.double()
    # How far the value would have to move for their rounding to be the nearest.
    short = (((x - theirs.double()).abs() - (x - after.double()).abs()) / 2).nan_to_num(0, 0, 0)
    noise = max((float((tensor - x).abs().nan_to_num(0, 0, 0).max()) for tensor in noisy), default=0.0)
    # A 16-bit scale may divide in its own dtype or in float32, and what is shown is rounded to that dtype.
    relative = max(_FLOOR / 10, torch.finfo(theirs.dtype).eps)
    allowed = TIE * step.double().abs() + relative * after.double().abs() + _FACTOR * noise
    return float((short / allowed).nan_to_num(0).max())


def _apart(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    ours, theirs = expected.double(), actual.double()
    finite = ours.isfinite()
    if not torch.equal(finite, theirs.isfinite()):
        return math.inf
    error, size = float((theirs - ours)[finite].norm()), float(ours[finite].norm())
    return error / size if size else math.inf if error else 0.0


def _segment(last: ir.Node, crosses: bool) -> list[ir.Node]:
    """The nodes since the quantisers before, the nearest first, and then the earlier ones if it `crosses`."""
    found, later = [last], list[ir.Node]()
    for node in found:
        for maker in dict.fromkeys(value and value.producer() for value in node.inputs):
            if maker and maker not in found and maker not in later:
                (later if maker.op_type in DEQUANTISERS else found).append(maker)
        if node is found[-1] and crosses:
            found += later
            later = []
    return found
