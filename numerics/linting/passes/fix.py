"""`lint --fix`: every pass in turn, with each rewrite checked before it is kept."""

import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch.export import ExportedProgram

from numerics._support.errors import NumericsError, summarize
from numerics._support.halving import failing_items
from numerics._support.logs import Progress, quietly
from numerics._support.output_kinds import FIXED_PROGRAM
from numerics._support.outputs import claim, write_output
from numerics.comparison.reference import NoReferenceError
from numerics.linting.findings import lint_program
from numerics.linting.passes.accumulation import find_accumulations
from numerics.linting.passes.arange import find_ranges
from numerics.linting.passes.exports import flat_module
from numerics.linting.passes.nodes import module_of
from numerics.linting.passes.norms import find_norms
from numerics.linting.passes.original import Original, new_findings
from numerics.linting.passes.records import Edit, Fixed
from numerics.linting.passes.regions import objections
from numerics.linting.passes.rewrites import Context, Finder, Key, Rewrite, find, rewritten
from numerics.linting.passes.zero_dim import find_chains
from numerics.linting.records import ERROR
from numerics.model.capture.as_called import export_as_called
from numerics.model.capture.capture import CaptureError
from numerics.model.program.locations import source_line
from numerics.model.program.nodes import op_of
from numerics.model.program.state import contained
from numerics.model.target import Target
from numerics.policy.lookup import Policy
from numerics.reference.judge.records import FAIL, INCONCLUSIVE

PASSES: dict[str, Finder] = {
    "resolve_zero_dim": find_chains,
    "integer_arange": find_ranges,
    "decompose_norms": find_norms,
    "set_accumulation": find_accumulations,
}
"""In this order, since a range may end in a resolved size, and a decomposed norm may lie in a detour."""


def fix_program(
    call: Target,
    dtype: str | None,
    policy: Policy,
    seed: int,
    path: Path,
    backends: Sequence[str | None] = (None,),
    progress: Progress = quietly,
) -> Fixed:
    """Save the model at `path`, with each rewrite that passes both alone and in the whole program."""
    if path.suffix.lower() != ".pt2":
        raise NumericsError(f"--fix writes an exported program, and {path} does not end in .pt2. Rename it.")
    claim(path, FIXED_PROGRAM)
    with contained(seed):
        progress("exporting the model to fix")
        try:
            program = export_as_called(call, dtype)
            fixer = _Fixer(program, policy, backends[0], seed)
        except (CaptureError, NoReferenceError) as error:
            raise NumericsError(f"no rewrite can be checked, so {path} was not written: {error}.") from error
        # What a backend needs on top comes last, since the other rewrites may bring it in.
        rounds = [
            *((name, backends[0]) for name in PASSES),
            *(("set_accumulation", text) for text in backends if text),
        ]
        for name, target in rounds:
            progress(f"fixing: {name}")
            program = fixer.improved(program, name, target)
        progress(f"saving {path}")
        content = io.BytesIO()
        try:
            torch.export.save(program, content)
            content.seek(0)
            problem = fixer.problem(lambda: torch.export.load(content))
        except Exception as error:
            problem = summarize(error)
        if problem:
            raise NumericsError(
                f"{path} was not written, since the program does not survive torch.export.save: {problem}. "
                "Have the model take and return only tensors, numbers, tuples and dicts."
            )
        write_output(path, FIXED_PROGRAM, content.getvalue())
        remaining = {
            finding.node + finding.rule: finding
            for name in backends
            for finding in lint_program(program, policy, name)
        }
        return Fixed(
            str(path), tuple(fixer.kept), tuple(fixer.rejected), tuple(remaining.values()), fixer.notes
        )


class _Fixer:
    def __init__(self, original: ExportedProgram, policy: Policy, backend: str | None, seed: int) -> None:
        self.policy, self.backend, self.seed = policy, backend, seed
        self.original = Original(original, policy, seed)
        self.findings = lint_program(original, policy, backend)
        self.kept: list[Edit] = []
        self.rejected: list[Edit] = []
        self.notes: tuple[str, ...] = ()
        """Those of the program that was judged last."""

    def improved(self, program: ExportedProgram, name: str, backend: str | None) -> ExportedProgram:
        finder = PASSES[name]
        if not (found := find(finder, Context(program, self.policy, backend))):
            return program
        reasons = objections(program, found, self.original.examples, self.policy, self.seed)
        made = functools.lru_cache(1)(functools.partial(rewritten, program, finder, self.policy, backend))
        accepted: tuple[Key, ...] = ()
        problem = None

        def accepts(keys: Sequence[Key]) -> bool:
            nonlocal accepted, problem
            problem = self.problem(functools.partial(made, (*accepted, *keys)))
            accepted += () if problem else tuple(keys)
            return not problem

        for key in failing_items([key for key in found if key not in reasons], accepts):
            reasons[key] = str(problem)
        edits = [_edit(name, rewrite, reasons.get(key)) for key, rewrite in found.items()]
        self.kept += [edit for edit in edits if not edit.reason]
        self.rejected += [edit for edit in edits if edit.reason and edit not in self.rejected]
        return made(accepted) if accepted else program

    def problem(self, make: Callable[[], ExportedProgram]) -> str | None:
        """What speaks against a whole rewritten program."""
        try:
            program = make()
            outputs = list(self.original.judge(flat_module(program)))
        except Exception as error:
            return f"the rewritten program raised {summarize(error, 160)}"
        self.notes = tuple(
            f"{output.name}: {output.reason}" for output in outputs if output.verdict == INCONCLUSIVE
        )
        if failed := next((output for output in outputs if output.verdict == FAIL), None):
            return f"the model's {failed.name} would fail: {failed.reason}"
        found = new_findings(self.findings, lint_program(program, self.policy, self.backend))
        return next(
            (
                f"it would bring in {finding.rule}: {finding.message}"
                for finding in found
                if finding.severity == ERROR
            ),
            None,
        )


def _edit(name: str, rewrite: Rewrite, reason: str | None) -> Edit:
    node = rewrite.node
    return Edit(name, op_of(node), rewrite.change, module_of(node), *source_line(node), reason)
