"""The mended file: written, checked, and held against the target as any candidate is."""

import tempfile
from dataclasses import replace
from pathlib import Path

import onnx

from numerics._support.errors import summarize
from numerics._support.output_kinds import ONNX_FIX
from numerics.comparison.checker import RunnerResult
from numerics.comparison.reference import Reference
from numerics.diagnosis.locate.fused_kernels import kernels_of
from numerics.diagnosis.records import Diagnosis
from numerics.diagnosis.search.fixes import Verifier, policy_of
from numerics.model.runs import Stopped
from numerics.onnx.cut import traced_of
from numerics.onnx.model import OnnxModel, copied
from numerics.onnx.target import OnnxTarget
from numerics.reference.judge.records import PASS
from numerics.runners.backends.tensorrt import TensorRTRtx
from numerics.runners.runner import Runner


def with_fixed_file(
    diagnosis: Diagnosis, judged: RunnerResult, verify: Verifier, path: Path | None
) -> Diagnosis:
    """Write the graph with the fix in place, or as it is if it has no fault. No `path` only checks it."""
    fix, runner, reference = diagnosis.fix, judged.runner, judged.call.reference
    if diagnosis.verdict != PASS and not (fix and fix.verified):
        return diagnosis
    assert isinstance(reference, Reference)
    policy = policy_of(fix.policy, runner.policy) if fix else runner.policy
    model = traced_of(reference.prepared(policy, runner.backend.name).rewritten.program).model
    found = with_written(diagnosis, model, runner, verify, path)
    if fix and found.no_fix_file:
        note = f"no fix was found: the graph can be mended, but {found.no_fix_file}."
        return replace(found, fix=None, no_fix_file=None).noting(note)
    return found


def with_written(
    diagnosis: Diagnosis, model: OnnxModel, runner: Runner, verify: Verifier, path: Path | None
) -> Diagnosis:
    """Check the model from a file. Nothing is left at `path` unless it passes on every call."""
    name = str(path or "the mended file")
    runner.progress(f"checking {name}")
    with tempfile.TemporaryDirectory() as folder:
        files = model.save(Path(folder, path.name if path else "mended.onnx"), ONNX_FIX)
        try:
            onnx.checker.check_model(files[0])
        except onnx.checker.ValidationError as error:
            fix = diagnosis.fix and replace(diagnosis.fix, verified=False)
            return replace(diagnosis, fix=fix, no_fix_file=f"onnx.checker says: {summarize(error, 200)}")
        saved = OnnxTarget.read(files[0], name if path else str(runner.candidate_name))
        checked = verify.check(replace(runner, candidate=saved, policy=runner.policy.as_built()))
        after = checked.result
        fix = diagnosis.fix and replace(diagnosis.fix, after=after, verified=after.verdict == PASS)
        if after.verdict != PASS:
            return replace(diagnosis, fix=fix, no_fix_file=f"from the file, {after.reason}")
        diagnosis = replace(diagnosis, fix=fix)
        if path is None:
            return diagnosis
        diagnosis = _with_build(diagnosis, checked, verify.calls.first, runner, name)
        written = () if diagnosis.no_fix_file else copied(files, path, ONNX_FIX)
        return replace(diagnosis, written=tuple(map(str, written)))


def _with_build(
    diagnosis: Diagnosis, checked: RunnerResult, unmended: Reference, runner: Runner, name: str
) -> Diagnosis:
    """For TensorRT, build the file too. A fix is withheld if the graph builds only without it."""
    reference, product = checked.call.reference, TensorRTRtx.product
    if not isinstance(reference, Reference) or (built := kernels_of(reference, checked.runner)) is None:
        return diagnosis
    if not isinstance(built, Stopped):
        return diagnosis.noting(f"{product} builds {name}. The engine was not run.")
    if diagnosis.fix and not built.at_limit and isinstance(kernels_of(unmended, runner), list):
        return replace(diagnosis, fix=replace(diagnosis.fix, verified=False), no_fix_file=built.reason)
    return diagnosis.noting(f"{name} could not be built into an engine: {built.reason}")
