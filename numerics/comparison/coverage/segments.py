"""Counting the segments of a graph."""

from collections.abc import Collection, Sequence

from numerics.runners.backends.survey import SurveyedOp


def count_segments(steps: Sequence[SurveyedOp], also_supported: Collection[str] = ()) -> int:
    """The fewest compiled segments that can run in turn, with the other ops between them.

    Each op goes as early as its inputs allow, as in Torch-TensorRT's partitioner.
    """
    turns: dict[str, int] = {}  # PyTorch has the even turns, and the backend the odd ones.
    earliest = latest = 0
    for step in steps:
        compiled = step.refusal is None or step.op in also_supported
        cuts = step.by_policy and not compiled
        ready = latest if cuts else max([earliest, *(turns.get(name, 0) for name in step.inputs)])
        turns[step.name] = turn = ready + (ready % 2 != compiled)
        earliest, latest = turn if cuts else earliest, max(latest, turn)
    return (latest + 1) // 2
