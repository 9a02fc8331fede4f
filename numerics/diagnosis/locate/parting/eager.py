"""A candidate that runs eagerly: trace its call, and say where that leaves the target."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, fx, nn

from numerics._support.errors import OpError
from numerics._support.formats.floats import FLOATS, is_wider, name_of
from numerics._support.torch_internals.deferred import DeferredCast
from numerics._support.torch_internals.dynamo import CompileExclusions
from numerics.comparison.callers import build_request
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import Reference
from numerics.diagnosis.locate.parting import arithmetic, blame
from numerics.diagnosis.locate.parting.index import ValueIndex
from numerics.diagnosis.locate.parting.layouts import EXACT, alike, figures
from numerics.diagnosis.locate.parting.values import Store, Values
from numerics.diagnosis.locate.parting.walk import Walk
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.diagnosis.search.limits import Limits
from numerics.diagnosis.search.minimise import Outcome
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import float_dtypes, info, op_of
from numerics.model.program.outputs import is_returned
from numerics.model.program.program import Program, fed_by_inputs
from numerics.model.program.weights import Weights
from numerics.model.quantised.records import Audit
from numerics.model.runs import Run, Stopped
from numerics.policy.ops import PRODUCTS, op_class
from numerics.reference.judge.judge import judge
from numerics.reference.judge.records import FAIL
from numerics.runners.candidates.builder import Builder, GivenCallable
from numerics.runners.candidates.matching import matched
from numerics.runners.candidates.pretrained import Pretrained
from numerics.runners.candidates.pt2 import Pt2File
from numerics.runners.sessions.callables import CallableSession


def paired(judged: RunnerResult, reference: Reference) -> "Pair | str":
    """Trace the failing call, after those that came before it. Or else say why it cannot be followed."""
    runner, calls, backend = judged.runner, judged.calls, judged.runner.backend
    if not isinstance(backend, Builder | GivenCallable | Pretrained | Pt2File):
        return "it is not PyTorch code"
    given, truths = judged.checked.outputs(), reference.truth.outputs
    shapes = [
        (given[name].shape, truths[name].value.shape)
        for name in truths
        if isinstance(given.get(name), Tensor)
    ]
    if shapes and all(own != true for own, true in shapes):
        return "no output has the target's shape"
    request = build_request(runner, calls, calls.first.source.original, CompileExclusions(backend="off"))
    session = CallableSession(backend, replace(request, is_quantised=False), runner.progress)
    for earlier in itertools.islice(calls.samples or [calls.target.sample], judged.call.index):
        session.run(earlier)
    program = session.traced(reference.source.target.sample)
    if isinstance(program, Stopped):
        return program.reason
    if fed_by_inputs(program).isdisjoint(program.outputs):
        return "its outputs are not computed from its inputs by PyTorch's ops"
    is_plain = all(op_of(node).startswith("aten.") for node in program.ops())  # Others may pack weights.
    if (
        is_plain
        and not program.weights
        and any(isinstance(w, nn.Parameter) for w in reference.source.original.weights.values())
    ):
        return "it reads no weights, as the target does"
    return Pair(program, judged, reference)


class Pair:
    """A candidate's graph beside its target's, on one call."""

    def __init__(self, own: Program, judged: RunnerResult, reference: Reference) -> None:
        self._own, self._judged, self._reference = own, judged, reference
        self._expectation = reference.prepared_for(judged.runner).expectation
        run = judged.checked.run
        self._audit = Audit(run.audit.format) if isinstance(run, Run) and run.audit else None
        self._inputs = own.feed(reference.source.target.sample).tensors
        self._names: dict[fx.Node, str] = {}
        """The target's name for each output."""

    @property
    def narrower(self) -> str | None:
        """The dtype of a product that is narrower than the declared one."""
        products = (node for node in self._own.ops() if op_class(op_of(node)) in PRODUCTS)
        names = (name for node in products for name in float_dtypes(node))
        return next((name for name in names if is_wider(self._own.dtype, name)), None)

    def diagnose(self, blank: Diagnosis, limits: Limits, with_rounding: bool = False) -> Diagnosis | None:
        """None if nothing is to blame. `with_rounding` also looks at how the candidate's own dtypes err."""
        with Store(limits.memory // 2) as store, torch.no_grad(), contextlib.suppress(OpError):
            if not self._shows_the_fault():
                return None
            walk = self._walk(store)
            walk.run(self._judged.runner.progress)
            found = blame.harmful(walk, self._judge, limits.budget(self._expectation.program))
            put_in = [*(parting for parting, _ in found), *filter(blame.is_opaque, walk.partings)]
            confirmed = bool(found) and self._judge_own(blame.mended(walk, put_in)).passed
            culprits = tuple(
                blame.culprit_of(one, confirmed, effect) for one, effect in blame.explained(walk, found)
            )
            if not culprits and with_rounding:
                culprits = self._of_rounding(walk)
            return (
                replace(blank, culprits=culprits, steps=tuple(arithmetic.side_by_side(walk)))
                if culprits
                else None
            )
        return None

    def _shows_the_fault(self) -> bool:
        outputs = dict(zip(self._own.outputs, Interpreter().run(self._own, self._inputs), strict=True))
        shapes = {name: expected.value.shape for name, expected in self._reference.truth.outputs.items()}
        self._names = _paired(self._own, {node: value.shape for node, value in outputs.items()}, shapes)
        return self._judge_own(outputs).failed

    def _of_rounding(self, walk: Walk) -> tuple[Culprit, ...]:
        differences, outputs = arithmetic.rounding_faults(walk)
        if not self._judge_own(outputs).passed:
            return ()
        culprits = [blame.culprit_of(difference, True, None) for difference in differences]
        firsts = {(one.module, one.file, one.line): one for one in reversed(culprits)}
        return tuple(one for one in culprits if one in firsts.values())

    def _walk(self, store: Store) -> Walk:
        own, reference, runner = self._own, self._reference, self._judged.runner
        original = _rounded_alike(reference.source.original, own)
        runner.progress("computing the target's values")
        index = ValueIndex(Values(original, reference.sample.tensors, store))
        theirs = dict(zip(original.output_names, original.outputs, strict=True))
        outputs = {node: theirs[name] for node, name in self._names.items()}
        gate = runner.policy.tables[f"gate.{self._judged.result.dtype}.relative_l2"].value
        return Walk(Values(own, self._inputs, store), index, outputs, gate if self._audit else None)

    def _judge_own(self, outputs: Mapping[fx.Node, Tensor]) -> Outcome:
        return self._judge({name: outputs[node] for node, name in self._names.items()})

    def _judge(self, outputs: Mapping[str, Tensor]) -> Outcome:
        program, shown = self._expectation.program, set(self._names.values())
        given = [
            outputs[name].to(info(node).dtypes[0]) if name in shown else None
            for name, node in zip(program.output_names, program.outputs, strict=True)
        ]
        result = judge(self._expectation, Run(tuple(given), is_deployed=True, audit=self._audit))
        return Outcome(result.verdict != FAIL, result.relative_l2)


def _paired(
    own: Program, sizes: Mapping[fx.Node, torch.Size], theirs: Mapping[str, torch.Size]
) -> dict[fx.Node, str]:
    """The target's name for each computed output that has its shape."""
    nodes = dict(zip(own.output_names, own.outputs, strict=True))
    returned = {
        re.sub(r"^output\['(.+)'\]$", r"\1", name): n for name, n in nodes.items() if is_returned(name)
    }
    ours = {name: shape for name, shape in theirs.items() if is_returned(name)}
    pairs = (
        matched(ours, {name: sizes[node] for name, node in returned.items()}, "outputs") if returned else {}
    )
    found = {name: nodes[name] for name in theirs if name in nodes and not is_returned(name)}
    found |= {name: returned[other] for name, other in pairs.items()}
    return {
        node: name
        for name, node in found.items()
        if node.op == "call_function" and sizes[node] == theirs[name] and sizes[node].numel()
    }


def _rounded_alike(target: Program, own: Program) -> Program:
    """The target with each weight rounded as the candidate's is, so that a cast hides no small fault."""
    dtype = getattr(torch, own.dtype)
    if not any(tensor.dtype == dtype for tensor in own.weights.tensors()):
        return target
    held = [
        tensor.detach() for tensor in own.weights.tensors() if tensor.is_floating_point() and tensor.numel()
    ]
    wide = [tensor for tensor in held if tensor.itemsize > dtype.itemsize]

    def is_rounded(weight: object) -> bool:
        if not (isinstance(weight, Tensor) and name_of(weight.dtype) in FLOATS and weight.numel()):
            return False
        if not is_wider(name_of(weight.dtype), own.dtype):
            return False
        if isinstance(weight, nn.Parameter):  # It may be part of a fused one, so a few elements stand for it.
            some = weight.detach().flatten()[:: weight.numel() // 4 + 1]
            return not any(all(bool((tensor == one).any()) for one in some) for tensor in wide)
        rounded = figures(weight.to(dtype))
        return any(t.numel() == weight.numel() and alike(figures(t), rounded, EXACT) for t in held)

    cast = {
        name: DeferredCast(weight, dtype) for name, weight in target.weights.items() if is_rounded(weight)
    }
    return replace(target, weights=Weights(target.weights | cast))
