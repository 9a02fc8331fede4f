"""Checking each rewrite on its own, on the values that reach it as the program runs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from numerics._support.errors import summarize
from numerics._support.formats.floats import FLOATS, FORMATS
from numerics._support.tensors import copy_of, identical, results_of
from numerics.linting.passes.exports import Example
from numerics.linting.passes.nodes import module_of, value_of
from numerics.linting.passes.rewrites import Key, Rewrite
from numerics.model.program.interpreter import Interpreter
from numerics.model.program.nodes import INFO, NodeInfo, float_dtypes
from numerics.model.program.program import Program
from numerics.model.program.sample import Sample
from numerics.model.program.weights import Weights
from numerics.policy.lookup import Policy
from numerics.reference.expectation import Expectation
from numerics.reference.judge.records import FAIL, OutputResult
from numerics.reference.judge.rewrites import judge_change
from numerics.reference.truth import Truth

_ROUNDINGS = 32
"""A detour through float64 was needless if going without costs no more than this many roundings."""


def objections(
    exported: ExportedProgram,
    rewrites: Mapping[Key, Rewrite],
    examples: Sequence[Example],
    policy: Policy,
    seed: int,
) -> dict[Key, str]:
    """Why each rewrite that cannot be kept cannot."""
    checks = _Checks(rewrites, policy, seed)
    state = {**exported.constants, **exported.state_dict}
    for example in examples:
        given, checks.label = iter(example.copies()), example.label
        inputs = [
            next(given) if spec.kind == InputKind.USER_INPUT else state.get(str(spec.target), torch.empty(0))
            for spec in exported.graph_signature.input_specs
        ]
        _Watcher(exported.graph_module, checks).run(
            *(copy_of(tensor) if isinstance(tensor, Tensor) else tensor for tensor in inputs)
        )
    reason = "the example inputs do not reach it with finite values"
    return {key: reason for key in rewrites if key not in checks.passed} | checks.failed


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
                other: values[other] for other in read if other is node or other not in rewrite.steps
            }
            if node is rewrite.nodes[-1] and key not in self.failed:
                try:
                    self._check(key, self._inputs.pop(key))
                except Exception as error:  # Whatever stops the check, the rewrite is unchecked.
                    self.failed[key] = f"checking it raised {summarize(error, 160)}"

    def _check(self, key: Key, inputs: Mapping[fx.Node, Any]) -> None:
        rewrite = self.rewrites[key]
        sample = Sample(tuple(tensor for tensor in inputs.values() if isinstance(tensor, Tensor)))
        before, after = Interpreter().run(_program(rewrite, inputs), sample.tensors), rewrite.evaluate(inputs)
        if rewrite.exact and not all(map(identical, after, before)):
            self.failed[key] = f"it gives other values{self.label}"
            return
        tensors = [index for index, value in enumerate(before) if isinstance(value, Tensor)]
        if tensors:
            program = _program(rewrite, inputs, tensors)
            truth = Truth.of(program, sample)
            expectation = Expectation(program, sample, truth, self.policy, self.seed)
            if not any(
                bool(output.value.isfinite().any()) or not output.value.numel()
                for output in truth.outputs.values()
            ):
                return
            for index, name in zip(tensors, truth.outputs, strict=True):
                result = judge_change(expectation, name, after[index], before[index])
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
    for node in (*fed, *(other for other in rewrite.nodes if other not in inputs)):
        copies[node] = (
            graph.placeholder(node.name) if node in inputs else graph.node_copy(node, copies.__getitem__)
        )
        value = value_of(node)
        dtypes = tuple(result.dtype if isinstance(result, Tensor) else None for result in results_of(value))
        copies[node].meta[INFO] = NodeInfo(dtypes, isinstance(value, list | tuple), module_of(node))
    outputs = tuple(copies[rewrite.results[index]] for index in results or range(len(rewrite.results)))
    graph.output(outputs)
    floats = [name for node in outputs for name in float_dtypes(node) if name in FLOATS]
    dtype = min(floats, key=lambda name: FORMATS[name].precision, default="float32")
    names = tuple(f"output {index}" for index in range(len(outputs)))
    return Program(graph, Weights(), names, dtype)
