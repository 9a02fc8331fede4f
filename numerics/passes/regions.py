"""Checking each rewrite on its own, on the values that reach it as the program runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from numerics._errors import summarize
from numerics._formats import FLOATS, FORMATS
from numerics._tensors import copy_of, results_of
from numerics.comparison.outputs import OutputJudge
from numerics.comparison.records import FAIL, OutputResult
from numerics.passes.exporting import Feed
from numerics.passes.judging import identical, judge_change
from numerics.passes.rewrites import Key, Rewrite, module_of, value_of
from numerics.policy.lookup import Policy
from numerics.program.graph import INFO, NodeInfo, Program, float_dtypes
from numerics.program.running import Runner
from numerics.reference.expectation import Sound, Truths

_ROUNDINGS = 32
"""A detour through float64 was needless if going without costs no more than this many roundings."""


def objections(
    exported: ExportedProgram,
    rewrites: Mapping[Key, Rewrite],
    feeds: Sequence[Feed],
    policy: Policy,
    seed: int,
) -> dict[Key, str]:
    """Why each rewrite that cannot be kept cannot."""
    checks = _Checks(rewrites, policy, seed)
    state = {**exported.constants, **exported.state_dict}
    for feed in feeds:
        given, checks.label = iter(feed.copies()), feed.label
        inputs = [
            next(given) if spec.kind == InputKind.USER_INPUT else state.get(str(spec.target), torch.empty(0))
            for spec in exported.graph_signature.input_specs
        ]
        _Watcher(exported.graph_module, checks).run(
            *(copy_of(each) if isinstance(each, Tensor) else each for each in inputs)
        )
    unreached = {
        key: "the example inputs do not reach it with finite values"
        for key in rewrites
        if key not in checks.passed
    }
    return unreached | checks.failed


class _Checks:
    def __init__(self, rewrites: Mapping[Key, Rewrite], policy: Policy, seed: int) -> None:
        self.rewrites, self.policy, self.seed, self.label = rewrites, policy, seed, ""
        self.passed: set[Key] = set()
        self.failed: dict[Key, str] = {}
        self._inputs: dict[Key, dict[fx.Node, Any]] = defaultdict(dict)
        self._keys: dict[fx.Node, list[Key]] = defaultdict(list)
        for key, rewrite in rewrites.items():
            for node in rewrite.nodes:
                self._keys[node].append(key)

    def seen(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> None:
        for key in self._keys.get(node, ()):
            rewrite = self.rewrites[key]
            read = node.all_input_nodes if node.op == "call_function" else [node]
            self._inputs[key] |= {
                each: values[each] for each in read if each is node or each not in rewrite.steps
            }
            if node is rewrite.nodes[-1] and key not in self.failed:
                try:
                    self._check(key, self._inputs.pop(key))
                except Exception as error:  # Whatever stops the check, the rewrite is unchecked.
                    self.failed[key] = f"checking it raised {summarize(error, 160)}"

    def _check(self, key: Key, inputs: Mapping[fx.Node, Any]) -> None:
        rewrite = self.rewrites[key]
        program = _program(rewrite, inputs)
        before, after = Runner().run(program), rewrite.evaluate(inputs)
        if rewrite.exact and not all(map(identical, after, before)):
            self.failed[key] = f"it gives other values{self.label}"
            return
        tensors = [index for index, each in enumerate(before) if isinstance(each, Tensor)]
        if tensors:
            program = _program(rewrite, inputs, tensors)
            truths, sound = Truths.of(program), Sound(program, self.policy, None, self.seed)
            if not any(
                bool(each.value.isfinite().any()) or not each.value.numel()
                for each in truths.outputs.values()
            ):
                return
            for index, (name, truth) in zip(tensors, truths.outputs.items(), strict=True):
                result = judge_change(OutputJudge(name, truth, sound), after[index], before[index])
                if result.verdict == FAIL and not _is_rounding(rewrite, result):
                    self.failed[key] = f"its result{self.label} is {result.reason}"
                    return
        self.passed.add(key)


def _is_rounding(rewrite: Rewrite, result: OutputResult) -> bool:
    if rewrite.narrows_to is None or result.measurement is None or not result.adequate:
        return False
    return result.measurement.relative_l2 <= _ROUNDINGS * FORMATS[rewrite.narrows_to].roundoff


class _Watcher(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, checks: _Checks) -> None:
        super().__init__(module)
        self.checks = checks

    def run_node(self, n: fx.Node) -> Any:
        value = self.env[n] = super().run_node(n)
        self.checks.seen(n, self.env)
        if isinstance(value, fx.GraphModule):
            return lambda *inputs: _Watcher(value, self.checks).run(*inputs)
        return value


def _program(
    rewrite: Rewrite, inputs: Mapping[fx.Node, Any], results: Sequence[int] | None = None
) -> Program:
    """The old nodes alone, with all of their results or those at the given places."""
    graph = fx.Graph()
    copies = dict(inputs)
    fed = [node for node, value in inputs.items() if isinstance(value, Tensor)]
    for node in (*fed, *(each for each in rewrite.nodes if each not in inputs)):
        copies[node] = (
            graph.placeholder(node.name) if node in inputs else graph.node_copy(node, copies.__getitem__)
        )
        value = value_of(node)
        dtypes = tuple(each.dtype if isinstance(each, Tensor) else None for each in results_of(value))
        copies[node].meta[INFO] = NodeInfo(dtypes, isinstance(value, list | tuple), module_of(node))
    outputs = tuple(copies[rewrite.results[index]] for index in results or range(len(rewrite.results)))
    graph.output(outputs)
    floats = [name for node in outputs for name in float_dtypes(node) if name in FLOATS]
    dtype = min(floats, key=lambda name: FORMATS[name].precision, default="float32")
    names = tuple(f"output {index}" for index in range(len(outputs)))
    return Program(graph, {}, tuple(inputs[node] for node in fed), names, dtype)
