"""`verify_pass`: does a compiler pass keep a model's values, and keep to the policy?"""

import os
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from numerics._support.errors import summarize
from numerics._support.torch_internals.graph_edits import graph_modules
from numerics.comparison.reference import NoReferenceError
from numerics.comparison.request import Request
from numerics.linting.findings import lint_program
from numerics.linting.passes.exports import exported_like, flat_module
from numerics.linting.passes.original import Original, new_findings
from numerics.linting.passes.records import Verification
from numerics.linting.passes.user_passes import Pass, passes_of, run_passes
from numerics.linting.records import ERROR, WARNING, Finding
from numerics.model.capture.as_called import export_as_called
from numerics.model.capture.capture import CaptureError
from numerics.model.program.state import contained
from numerics.model.target import Target
from numerics.policy.load import PolicyLike
from numerics.policy.lookup import Policy
from numerics.reference.judge.records import FAIL, INCONCLUSIVE, PASS, worst_verdict


def verify_pass(
    model: Any,
    args: Any,
    rewrite: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: object = None,
    policy: PolicyLike = None,
    dynamic_shapes: Any = None,
    takes: str | None = None,
    seed: int | None = None,
) -> Verification:
    """Run the pass `rewrite` on a copy of the model's graph, and judge the result against the float64 truth.

    The pass takes a graph module, a graph or an exported program, and returns a new one or works in place.
    It may also be a decomposition table, or a list of passes, and it may be given first. `takes` says which
    of `graph_module`, `graph` and `exported_program` it wants, where its signature does not.

    It fails if it raises, changes an output's values, dtype or shape, or brings in a lint error or warning.
    With `dynamic_shapes`, as torch.export takes them, larger and smaller inputs are tried too.
    """
    if callable(args) or isinstance(args, ExportedProgram):
        rewrite, model, args = model, args, rewrite
    request = Request.of("cpu", dtype=dtype, policy=policy, seed=seed)
    passes, target = passes_of(rewrite, takes), Target.checked(model, args, kwargs)
    # The project's default dtype is for models. An exported program has its own.
    cast = None if dtype is None and isinstance(model, ExportedProgram) else request.precision.dtype
    with contained(request.seed):
        try:
            exported = export_as_called(target, cast, dynamic_shapes)
            result = _verify(exported, passes, request.policy, request.seed)
        except (CaptureError, NoReferenceError) as error:
            result = Verification(INCONCLUSIVE, getattr(error, "stage", "capture"), str(error))
    return replace(result, policy=request.policy.name, seed=request.seed)


def _verify(exported: ExportedProgram, passes: Sequence[Pass], policy: Policy, seed: int) -> Verification:
    original, before = Original(exported, policy, seed), flat_module(exported)
    try:
        after = run_passes(passes, exported)
    except (Exception, SystemExit) as error:
        return Verification(FAIL, "pass", f"the pass raised {summarize(error)}{_place(error)}")
    changed = _steps(after) != _steps(before)
    try:
        outputs = tuple(original.judge(after))
    except Exception as error:
        return Verification(FAIL, "run", f"the rewritten graph raised {summarize(error)}", changed)
    verdict = worst_verdict(output.verdict for output in outputs)
    reason = next(
        (f"{output.name}: {output.reason}" for output in outputs if output.verdict == verdict != PASS), None
    )
    result = Verification(verdict, "compare", reason, changed, outputs)
    try:
        # Traced again, since the dtypes that a pass leaves in `meta` may be stale.
        found = new_findings(
            *(lint_program(exported_like(module, exported), policy) for module in (before, after))
        )
    except CaptureError as error:
        reason = f"the rewritten graph cannot be linted, since {error}"
        return (
            result if verdict == FAIL else replace(result, verdict=INCONCLUSIVE, stage="lint", reason=reason)
        )
    result = replace(result, findings=tuple(found))
    if verdict != FAIL and (first := next((finding for finding in found if _violates(finding)), None)):
        reason = f"it brings in {first.rule} at {first.op}: {first.message}"
        return replace(result, verdict=FAIL, stage="lint", reason=reason)
    return result


def _violates(finding: Finding) -> bool:
    """Fusing ops into a custom one is what many passes are for, and its values have been judged."""
    return finding.severity == ERROR or (finding.severity == WARNING and finding.rule != "unknown-op")


def _place(error: BaseException) -> str:
    """The innermost line that is neither torch's nor ours."""
    libraries = tuple(str(path) + os.sep for path in (Path(torch.__file__).parent, Path(__file__).parents[2]))
    stack = traceback.extract_tb(error.__traceback__)
    frames = [summary for summary in stack if not summary.filename.startswith((*libraries, "<"))]
    return f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def _steps(root: fx.GraphModule) -> list[tuple[Any, ...]]:
    """What the graphs compute, whatever their nodes are called."""
    steps = []
    for module in graph_modules(root).values():
        nodes = [
            node
            for node in module.graph.nodes
            if node.op != "get_attr" and "._assert" not in str(node.target)
        ]
        places = {node: f"%{index}" for index, node in enumerate(nodes)}
        places |= {node: str(node.target) for node in module.graph.nodes if node not in places}
        for node in nodes:
            arguments = fx.node.map_arg((node.args, node.kwargs), places.__getitem__)
            steps.append((node.op == "placeholder" or node.target, repr(arguments)))
    return steps
