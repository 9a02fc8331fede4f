"""Holding a rewritten graph against the float64 truth of the graph that it came from."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram

from numerics._support.errors import summarize
from numerics._support.formats.precision import AS_IS
from numerics._support.tensors import copy_of, identical, named_leaves
from numerics._support.torch_internals import tree_flatten, tree_unflatten
from numerics.comparison.reference import NoReferenceError, refuse_random
from numerics.linting.passes.exports import Example, call_of, examples_of, flat_module, user_inputs
from numerics.linting.records import Finding
from numerics.model.capture.capture import CaptureError
from numerics.model.casts.kept_ops import is_cast, keep_ops
from numerics.model.program.nodes import float_dtypes, info, is_op, site_of
from numerics.model.program.outputs import ValueKind, is_returned, output_name
from numerics.model.program.program import Program
from numerics.model.source import Source, open_source
from numerics.policy.catalog.lint_rules import SEVERITIES
from numerics.policy.lookup import Policy
from numerics.reference.expectation import Expectation
from numerics.reference.judge.records import FAIL, PASS, OutputResult
from numerics.reference.judge.rewrites import judge_change
from numerics.reference.truth import Truth


class Original:
    """What any rewrite of one program must still give."""

    def __init__(self, exported: ExportedProgram, policy: Policy, seed: int) -> None:
        """Raises `NoReferenceError` where the program has no truth."""
        layout = exported.call_spec.out_spec
        numbered = tree_unflatten(range(layout.num_leaves), layout)
        names = {index: name for name, index in named_leaves(numbered, "output") if isinstance(index, int)}
        self._outputs = [names.get(index, f"output {index}") for index in range(layout.num_leaves)]
        self._inputs = [node.name for node in user_inputs(exported)]
        self.examples = list(examples_of(exported))
        module = flat_module(exported)
        try:
            sources = [
                open_source(call_of(exported, example), AS_IS, seed, run=False) for example in self.examples
            ]
            self._gate = policy.tables[f"gate.{sources[0].dtype}.relative_l2"].value
            self._expectations = [_expectation(source, policy) for source in sources]
            self._before = [self._observe(module, example) for example in self.examples]
        except CaptureError as error:
            raise NoReferenceError("capture", str(error)) from error
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            raise NoReferenceError("reference", f"the float64 truth failed: {summarize(error)}") from error

    def judge(self, module: fx.GraphModule) -> Iterator[OutputResult]:
        """Each output and each write of a flat module. Raises what the module raises."""
        for example, expectation, before in zip(self.examples, self._expectations, self._before, strict=True):
            after = self._observe(module, example)
            if (count := sum(is_returned(name) for name in after)) != len(self._outputs):
                yield OutputResult("the result", FAIL, f"it has {count} values, and had {len(self._outputs)}")
                return
            for name, old in before.items():
                if name in expectation.truth.outputs:
                    result = judge_change(expectation, name, after.get(name), old)
                    yield replace(result, name=name + example.label)
                elif identical(new := after.get(name), old) or self._is_close(new, old):
                    yield OutputResult(name + example.label, PASS, tolerance_used=0.0)
                else:
                    yield OutputResult(name + example.label, FAIL, f"it is {new!r:.60}, and was {old!r:.60}")
            for name in sorted(after.keys() - before.keys()):
                yield OutputResult(name + example.label, FAIL, "it is written to, and was only read")

    def _is_close(self, new: Any, old: Any) -> bool:
        """For a Python float, which has no baseline."""
        return type(new) is type(old) is float and math.isclose(new, old, rel_tol=self._gate)

    def _observe(self, module: fx.GraphModule, example: Example) -> dict[str, Any]:
        """The outputs, and the inputs and weights that the call changed. Those are put back."""
        inputs = example.copies()
        held: dict[str, Any] = {
            output_name(ValueKind.INPUT, name): value
            for name, value in zip(self._inputs, inputs, strict=True)
        }
        held |= {
            output_name(ValueKind.BUFFER, name): tensor
            for name, tensor in module.named_buffers(remove_duplicate=False)
        }
        held |= {
            output_name(ValueKind.PARAMETER, name): parameter
            for name, parameter in module.named_parameters(remove_duplicate=False)
        }
        saved = {name: copy_of(tensor) for name, tensor in held.items() if isinstance(tensor, Tensor)}
        returned = tree_flatten(module(*inputs))[0]
        names = [*self._outputs, *(f"output {index}" for index in range(len(self._outputs), len(returned)))]
        written = [name for name, old in saved.items() if not identical(held[name], old)]
        seen = {**dict(zip(names, returned, strict=False)), **{name: held[name] for name in written}}
        seen = {
            name: copy_of(tensor) if isinstance(tensor, Tensor) else tensor for name, tensor in seen.items()
        }
        for name in written:
            held[name].copy_(saved[name])
        return seen


def _expectation(source: Source, policy: Policy) -> Expectation:
    program = source.narrowed
    refuse_random(program)
    outputs = zip(program.output_names, program.outputs, strict=True)
    tensors = {name: node for name, node in outputs if info(node).dtypes[0]}
    program.nodes[-1].args = (tuple(tensors.values()),)
    program = replace(program, output_names=tuple(tensors))
    sample = program.feed(source.target.sample)
    return Expectation(_as_allowed(program, policy), sample, Truth.of(program, sample), policy, source.seed)


def _as_allowed(program: Program, policy: Policy) -> Program:
    """The program without the detours through float64 that a pass may take out."""
    ends = [node for node in program.nodes[:-1] if node.op != "call_function"]
    if any("float64" in float_dtypes(node) for node in (*ends, *program.outputs)):
        return program
    wide = [n for n in filter(is_op, program.nodes) if "float64" in float_dtypes(n) and not is_cast(n)]
    required = (
        policy.setting("require", "accumulate", replace(site_of(node), dtype=program.dtype)) for node in wide
    )
    if any(decision.value == "float64" for decision in required):
        return program
    return keep_ops(program, dict.fromkeys(wide, "float32"), program)


def new_findings(before: Sequence[Finding], after: Sequence[Finding]) -> list[Finding]:
    """The findings that a pass brought in. It renames nodes, so they are matched by rule and module."""
    left, found = list(before), []
    for finding in sorted(after, key=lambda other: (not other.module, -_weight(other))):
        alike = [old for old in left if old.rule == finding.rule and _weight(old) >= _weight(finding)]
        if matches := [old for old in alike if not finding.module or old.module == finding.module]:
            left.remove(min(matches, key=lambda old: (bool(old.module), _weight(old))))
        else:
            found.append(finding)
    return found


def _weight(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)
