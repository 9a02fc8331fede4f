"""An ONNX model as a source of programs. Each is traced from a graph that could be written to a file."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from numerics._support.errors import TargetError
from numerics._support.formats.floats import FLOATS
from numerics._support.formats.precision import Precision
from numerics._support.tensors import identical
from numerics.model.capture.eager import EagerRun
from numerics.model.capture.effects import Effects
from numerics.model.capture.trace import READ
from numerics.model.program.nodes import origin_of, site_of
from numerics.model.program.program import Program
from numerics.model.source import Rewritten, Source, applied_rules
from numerics.model.target import Target
from numerics.onnx.convert import Converter
from numerics.onnx.cut import traced_of
from numerics.onnx.model import OnnxModel
from numerics.onnx.tracing import Input, NodeError, trace_model
from numerics.policy.lookup import Policy
from numerics.policy.rules import Origin, Site

Kept = frozenset[tuple[str, str]]
_HELD = 2
"""How many conversions are held beside the plain one, so that one build serves all samples."""


class OnnxSource(Source):
    """The programs of one ONNX model on one sample."""

    is_saved_graph = True

    def __init__(
        self, target: Target, precision: Precision, seed: int, like: "OnnxSource | None" = None
    ) -> None:
        """`like` is the source of another call, whose conversions serve this one too."""
        self.model: OnnxModel = target.model
        self._latest: tuple[OnnxModel, Program] | None = None
        self._like = like
        self._follow: Mapping[str, Tensor] = {}
        """The outcomes that give each trace its sizes: the first trace's own, or else the truth's."""
        super().__init__(
            target, precision, seed, EagerRun(Effects({}, {}, frozenset(), 0), self.model, True, False)
        )

    def _open(self, precision: Precision) -> None:
        like, self._like = self._like, None
        self.original = self._first_trace()
        self._follow = traced_of(self.original).decided
        self.dtype = precision.dtype or self.original.dtype
        self._convert: Converter = like._convert if like else self._converter()
        self._models: dict[Kept, OnnxModel] = like._models if like else {}
        if self.dtype == self.original.dtype:
            self._models[Kept()] = self.model
        self.narrowed = self.original if self.dtype == self.original.dtype else self._keeping_nodes(Kept())
        self._cast = None if self.narrowed is self.original else self.dtype

    def is_quantised_as_given(self, program: Program) -> bool:
        return self.model.is_quantised and program is self.narrowed and self.dtype == self.original.dtype

    def _first_trace(self) -> Program:
        try:
            return self._traced(self.model)
        except NodeError as error:
            raise TargetError(f"{self.model.name} does not run on its inputs: {error}. Check them.") from None

    def _converter(self) -> Converter:
        return Converter(self.model, self.original.dtype, self.dtype)

    def _traced(self, model: OnnxModel) -> Program:
        pairs = zip(model.input_names, self.target.sample.tensors, strict=True)
        inputs = [Input(name, tensor, name) for name, tensor in pairs]
        return trace_model(model, inputs, self.seed, follow=self._follow)

    def following(self, outcomes: Sequence[Tensor]) -> Self:
        follow = dict(zip(self._follow, outcomes, strict=False))
        if all(identical(outcome.double(), self._follow[name].double()) for name, outcome in follow.items()):
            return self
        other = copy.copy(self)
        other._follow, other._like, other._latest, other._rewritten = follow, self, None, {}
        other._open(self._precision)
        return other

    def _keeping_nodes(self, kept: Kept) -> Program:
        if kept not in self._models:
            for old in [model for model in self._models if model][: 1 - _HELD]:
                del self._models[old]
            self._models[kept] = self._convert(dict(kept))
        if self._latest is None or self._latest[0] is not self._models[kept]:
            self._latest = self._models[kept], replace(self._traced(self._models[kept]), dtype=self.dtype)
        return self._latest[1]

    def at(self, target: Target, eager: EagerRun | None) -> Source:
        if self.holds_for(target):
            return super().at(target, self.eager)
        return OnnxSource(target, self._precision, self.seed, self)

    def holds_for(self, target: Target) -> bool:
        """A trace holds for other values unless a shape or a branch depends on them."""
        programs = self.original, self.narrowed
        return target.sample.shapes == self.target.sample.shapes and not any(map(_holds_values, programs))

    def with_open_sizes(self, varying: tuple[tuple[int, ...], ...]) -> Source:
        return self

    def rewritten(self, policy: Policy, backend: str | None) -> Rewritten:
        if not policy.has("apply"):
            return Rewritten(self.narrowed)
        sites = {
            name: [
                Site(
                    "",
                    self.dtype,
                    backend,
                    self.model.place_of(node).module or "",
                    node=name,
                    op_type=node.op_type,
                )
            ]
            for name, node in self.model.nodes.items()
        }
        for op in self.narrowed.ops():
            sites.setdefault(origin_of(op).name, []).insert(0, site_of(op, backend))
        kept, eager, counts = dict[str, str](), set[str](), Counter[Origin | None]()
        for name, own in sites.items():
            wanted = (policy.setting("apply", "compute", site) for site in own if site.dtype in FLOATS)
            if (
                decision := next((other for other in wanted if other.value), None)
            ) and name in self.model.nodes:
                kept[name] = decision.value
                counts[decision.origin] += 1
            left = (policy.setting("apply", "eager", site) for site in own)
            if decision := next((other for other in left if other.value), None):
                eager.add(name)
                counts[decision.origin] += 1
        program = self._keeping_nodes(Kept(kept.items())) if kept else self.narrowed
        if eager:
            outer = {origin_of(op).outer for op in program.ops() if origin_of(op).name in eager}
            program = program.with_eager({op for op in program.ops() if origin_of(op).outer in outer})
        model = traced_of(program).model
        actions = dict.fromkeys(eager, "eager") | model.kept
        changed = {op: actions[name] for op in program.ops() if (name := origin_of(op).name) in actions}
        nodes = {model.info_of(node): actions[name] for name, node in model.nodes.items() if name in actions}
        return Rewritten(program, applied_rules(policy, counts), changed, nodes)


def _holds_values(program: Program) -> bool:
    return traced_of(program).drew or any(READ in node.meta for node in program.nodes)
