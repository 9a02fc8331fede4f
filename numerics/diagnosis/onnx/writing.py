"""The mended file: written, checked, and held against the target as any candidate is."""

import tempfile
from dataclasses import replace
from pathlib import Path

import onnx

from numerics._support.errors import summarize
from numerics.comparison.reference import Subject
from numerics.comparison.tally import Judged, check_turns
from numerics.comparison.through_file import FileTurns
from numerics.diagnosis.records import Diagnosis
from numerics.diagnosis.search.fixes import Verifier, policy_of
from numerics.diagnosis.search.plans import EAGER
from numerics.onnx.cut import traced_of
from numerics.onnx.model import OnnxModel, copied
from numerics.onnx.target import OnnxTarget
from numerics.reference.judge.records import PASS


def with_fixed_file(diagnosis: Diagnosis, judged: Judged, verify: Verifier, path: Path) -> Diagnosis:
    """Write the graph with the diagnosis's fix in place, or as it is if it has no fault."""
    fix, executor, subject = diagnosis.fix, judged.executor, judged.turn.subject
    if diagnosis.verdict != PASS and not (fix and fix.verified):
        return _noted(diagnosis, f"{path} was not written, since there is no verified fix.")
    if fix and any(each.action == EAGER for each in fix.ops):
        reason = f"{executor.backend.name} computes a node wrongly, and no choice of dtypes mends that"
        return _noted(diagnosis, f"{path} was not written: {reason}. Replace the node, or ask for --repro.")
    assert isinstance(subject, Subject)
    policy = policy_of(fix.policy) if fix else executor.policy
    model = traced_of(subject.prepared(policy, executor.backend.name)[0].program).model
    return with_written(diagnosis, model, judged, verify, path)


def with_written(
    diagnosis: Diagnosis, model: OnnxModel, judged: Judged, verify: Verifier, path: Path
) -> Diagnosis:
    """Nothing is left at `path` unless what was written passes on every call."""
    executor, turns = judged.executor, judged.turns
    executor.progress(f"checking {path}")
    with tempfile.TemporaryDirectory() as folder:
        files = model.save(Path(folder, path.name))
        try:
            onnx.checker.check_model(files[0])
        except onnx.checker.ValidationError as error:
            return _noted(
                diagnosis, f"{path} was not written, since onnx.checker says: {summarize(error, 200)}"
            )
        saved = replace(
            executor, candidate=OnnxTarget.read(files[0], str(path)), policy=executor.policy.as_built()
        )
        base = turns.base if isinstance(turns, FileTurns) else turns
        after = check_turns(base, [saved], verify.case, metrics=verify.metrics)[0][0].result
        fix = diagnosis.fix and replace(diagnosis.fix, after=after, verified=after.verdict == PASS)
        if after.verdict != PASS:
            return _noted(
                replace(diagnosis, fix=fix), f"{path} was not written: from the file, {after.reason}"
            )
        return replace(diagnosis, fix=fix, written=tuple(map(str, copied(files, path))))


def _noted(diagnosis: Diagnosis, note: str) -> Diagnosis:
    return replace(diagnosis, notes=(*diagnosis.notes, note))
