"""Where a file's graph parts from its model's, with both in float64 so that no runtime plays a part."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from numerics._support.errors import OpError
from numerics.comparison.checker import RunnerResult
from numerics.comparison.onnx_candidate import FileReference
from numerics.diagnosis.locate.node_names import with_node_names
from numerics.diagnosis.locate.parting import blame
from numerics.diagnosis.locate.parting.index import ValueIndex
from numerics.diagnosis.locate.parting.layouts import distance
from numerics.diagnosis.locate.parting.values import Store, Values
from numerics.diagnosis.locate.parting.walk import Walk
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.diagnosis.search.limits import Limits
from numerics.diagnosis.search.minimise import Outcome
from numerics.model.program.nodes import info
from numerics.reference.judge.records import EXPORT

CAUSE = "wrong_export"
_HARMLESS = 0.1
"""A difference that gives less than this share of the output's error is not what fails it."""


def diagnose_export(blank: Diagnosis, judged: RunnerResult, limits: Limits) -> Diagnosis:
    reference, result = judged.call.reference, judged.result
    found = blank.noting(f"{result.backend} is not to blame for it, and no choice of dtypes mends it.")
    if not isinstance(reference, FileReference):
        return found
    name = next(output.name for output in result.outputs if output.blame == EXPORT)
    with Store(limits.memory // 2) as store, torch.no_grad(), contextlib.suppress(OpError):
        found = replace(found, culprits=_culprits(judged, reference, name, store, limits))
    return with_node_names(found, reference.source.narrowed)


def _culprits(
    judged: RunnerResult, reference: FileReference, name: str, store: Store, limits: Limits
) -> tuple[Culprit, ...]:
    (file, sample), target, runner = reference.source.unrounded(0), reference.target, judged.runner
    file, model = reference.hold(file), target.hold(target.source.original)
    truth = reference.truth.outputs[name].value
    ours, theirs = (program.outputs[program.output_names.index(name)] for program in (file, model))
    own_value = reference.unrounded(0).outputs[name].value
    if own_value.shape != truth.shape and target.decisions:  # No value after another length can be paired.
        return ()
    gap = distance(own_value, truth)

    def judge(outputs: Mapping[str, Tensor]) -> Outcome:
        return Outcome((error := distance(outputs[name], truth)) <= _HARMLESS * min(gap, 1), error)

    index = ValueIndex(Values(model, target.sample.tensors, store))
    gate = runner.policy.tables[f"gate.{judged.result.dtype}.relative_l2"].value
    walk = Walk(
        Values(file, sample.tensors, store),
        index,
        {ours: theirs},
        None if judged.result.dtype == file.dtype else gate,
    )
    walk.run(runner.progress)
    found = blame.harmful(walk, judge, limits.budget(model))
    confirmed = judge({name: blame.mended(walk, walk.partings, wide=True)[ours]}).passed
    culprits = []
    for difference, effect in blame.explained(walk, found):
        own, other = blame.culprit_of(difference, confirmed, effect), info(difference.counterpart)
        if not own.file and (other.file or not own.module):
            own = replace(own, module=other.module, file=other.file, line=other.line)
        culprits.append(replace(own, cause=CAUSE, evidence=f"in float64, {own.evidence}"))
    return tuple(culprits)
