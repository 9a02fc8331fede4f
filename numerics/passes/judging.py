"""Holding a rewritten graph against the float64 truth of the graph that it came from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from numerics._errors import summarize
from numerics._tensors import copy_of, named_leaves
from numerics._torch import tree_flatten, tree_unflatten
from numerics.comparison.outputs import OutputJudge, malformed
from numerics.comparison.records import FAIL, INCONCLUSIVE, PASS, OutputResult
from numerics.comparison.subject import NoReferenceError
from numerics.linting.records import Finding
from numerics.passes.exporting import Feed, call_of, feeds_of, flat_module, user_inputs
from numerics.policy.lint_rules import SEVERITIES
from numerics.policy.lookup import Policy
from numerics.program.capture import CaptureError, capture
from numerics.program.graph import Program, float_dtypes, info, is_op, site_of
from numerics.program.randomness import random_ops
from numerics.reference.expectation import Sound, Truths
from numerics.rewriting.casts import is_cast, keep_ops


class Reference:
    """What any rewrite of one program must still give."""

    def __init__(self, exported: ExportedProgram, policy: Policy, seed: int) -> None:
        """Raises `NoReferenceError` where the program has no truth."""
        layout = exported.call_spec.out_spec
        numbered = tree_unflatten(range(layout.num_leaves), layout)
        names = {index: name for name, index in named_leaves(numbered, "output") if isinstance(index, int)}
        self._outputs = [names.get(index, f"output {index}") for index in range(layout.num_leaves)]
        self._inputs = [node.name for node in user_inputs(exported)]
        self.feeds = list(feeds_of(exported))
        module = flat_module(exported)
        try:
            programs = [capture(call_of(exported, each), seed=seed) for each in self.feeds]
            self._gate = policy.tables[f"gate.{programs[0].dtype}.relative_l2"].value
            self._judges = [_judges(each, policy, seed) for each in programs]
            self._before = [self._observe(module, each) for each in self.feeds]
        except CaptureError as error:
            raise NoReferenceError("capture", str(error)) from error
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise NoReferenceError("reference", f"the float64 truth failed: {summarize(error)}") from error

    def judge(self, module: fx.GraphModule) -> Iterator[OutputResult]:
        """Each output and each write of a flat module. Raises what the module raises."""
        for feed, judges, before in zip(self.feeds, self._judges, self._before, strict=True):
            after = self._observe(module, feed)
            if (count := sum(name.startswith("output") for name in after)) != len(self._outputs):
                yield OutputResult("the result", FAIL, f"it has {count} values, and had {len(self._outputs)}")
                return
            for name, old in before.items():
                if name in judges:
                    yield replace(judge_change(judges[name], after.get(name), old), name=name + feed.label)
                elif identical(new := after.get(name), old) or self._is_close(new, old):
                    yield OutputResult(name + feed.label, PASS, tolerance_used=0.0)
                else:
                    yield OutputResult(name + feed.label, FAIL, f"it is {new!r:.60}, and was {old!r:.60}")
            for name in sorted(after.keys() - before.keys()):
                yield OutputResult(name + feed.label, FAIL, "it is written to, and was only read")

    def _is_close(self, new: Any, old: Any) -> bool:
        """For a Python float, which has no baseline."""
        return type(new) is type(old) is float and math.isclose(new, old, rel_tol=self._gate)

    def _observe(self, module: fx.GraphModule, feed: Feed) -> dict[str, Any]:
        """The outputs, and the inputs and weights that the call changed. Those are put back."""
        inputs = feed.copies()
        held = {f"input {name}": each for name, each in zip(self._inputs, inputs, strict=True)}
        held |= {f"buffer {name}": each for name, each in module.named_buffers(remove_duplicate=False)}
        held |= {f"parameter {name}": each for name, each in module.named_parameters(remove_duplicate=False)}
        saved = {name: copy_of(each) for name, each in held.items() if isinstance(each, Tensor)}
        returned = tree_flatten(module(*inputs))[0]
        names = [*self._outputs, *(f"output {index}" for index in range(len(self._outputs), len(returned)))]
        written = [name for name, old in saved.items() if not identical(held[name], old)]
        seen = {**dict(zip(names, returned, strict=False)), **{name: held[name] for name in written}}
        seen = {name: copy_of(each) if isinstance(each, Tensor) else each for name, each in seen.items()}
        for name in written:
            held[name].copy_(saved[name])
        return seen


def _judges(program: Program, policy: Policy, seed: int) -> dict[str, OutputJudge]:
    if drawn := random_ops(program):
        raise NoReferenceError(
            "capture",
            f"the graph draws random numbers ({', '.join(drawn)}). "
            "Call model.eval(), or pass the noise in as an input",
        )
    tensors = {
        name: node
        for name, node in zip(program.output_names, program.outputs, strict=True)
        if info(node).dtypes[0]
    }
    program.nodes[-1].args = (tuple(tensors.values()),)
    program = replace(program, output_names=tuple(tensors))
    truths, sound = Truths.of(program), Sound(_as_allowed(program, policy), policy, None, seed)
    return {name: OutputJudge(name, truths.outputs[name], sound) for name in tensors}


def _as_allowed(program: Program, policy: Policy) -> Program:
    """A pass may take a detour through float64 out, so the detour's accuracy is not asked of it."""
    ends = [node for node in program.nodes[:-1] if node.op != "call_function"]
    if any("float64" in float_dtypes(node) for node in (*ends, *program.outputs)):
        return program
    wide = [
        node
        for node in program.nodes
        if is_op(node) and "float64" in float_dtypes(node) and not is_cast(node)
    ]
    required = (
        policy.setting("require", "accumulate", replace(site_of(node), dtype=program.dtype)) for node in wide
    )
    if any(each.value == "float64" for each in required):
        return program
    return keep_ops(program, dict.fromkeys(wide, "float32"), program)


def identical(first: Any, second: Any) -> bool:
    """Whether two values are the same, NaN for NaN."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        same_kind = first.shape == second.shape and first.dtype == second.dtype
        return same_kind and (
            torch.equal(first, second)
            or bool(((first == second) | ((first != first) & (second != second))).all())
        )
    return type(first) is type(second) and (first == second or (first != first and second != second))


def judge_change(judge: OutputJudge, after: Any, before: Tensor) -> OutputResult:
    """A fault that the graph had before is not the rewrite's, but it hides what the rewrite did."""
    if after is None and not judge.name.startswith("output"):
        return OutputResult(judge.name, FAIL, "it is no longer written to")
    if problem := malformed(after, before.shape, before.dtype):
        return OutputResult(judge.name, FAIL, problem)
    truth = judge.expected.value
    if truth.numel() and bool(truth.isnan().all()) and identical(after, before):
        return OutputResult(
            judge.name, INCONCLUSIVE, "the truth is NaN throughout. Check the inputs and weights"
        )
    new = judge.judge(after)
    if new.verdict == PASS or (old := judge.judge(before)).verdict == PASS:
        return new
    if identical(after, before) and bool(after.isfinite().all()):
        return replace(new, verdict=PASS, reason=None)
    ours, theirs = new.measurement, old.measurement
    if ours is None or theirs is None or ours.nonfinite_mismatches > theirs.nonfinite_mismatches:
        return new
    is_noise = new.conformant and math.isfinite(ours.relative_l2)
    is_better = ours.nonfinite_mismatches < theirs.nonfinite_mismatches
    if (
        is_noise
        or is_better
        or identical(after, before)
        or not ours.finite_relative_l2 > 2 * theirs.finite_relative_l2
    ):
        return replace(
            new, verdict=INCONCLUSIVE, reason=f"it already failed before the rewrite: {old.reason}"
        )
    return new


def new_findings(before: Sequence[Finding], after: Sequence[Finding]) -> list[Finding]:
    """A pass renames nodes and ops, so findings are matched by rule, and by module where a node has one."""
    left, found = list(before), []
    for each in sorted(after, key=lambda each: (not each.module, -_weight(each))):
        alike = [old for old in left if old.rule == each.rule and _weight(old) >= _weight(each)]
        if matches := [old for old in alike if not each.module or old.module == each.module]:
            left.remove(min(matches, key=lambda old: (bool(old.module), _weight(old))))
        else:
            found.append(each)
    return found


def _weight(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)
