"""Telling a wrong kernel from an optimiser's rewrite, and finding the op that was rewritten."""

from dataclasses import replace

from torch import Tensor, fx

from numerics.diagnosis.locate.suspects import Suspect
from numerics.model.program.nodes import info, op_of, parts_of
from numerics.model.program.observations import Observation
from numerics.model.program.program import Program
from numerics.model.runs import Stopped
from numerics.reference.exact_op import ExactOp
from numerics.reference.judge.ops import check_op
from numerics.runners.runner import Executor


def skipped_producer(
    seen: Observation, exact_op: ExactOp, earlier: dict[fx.Node, Observation]
) -> Suspect | None:
    """An op looks wrong if the one before it was removed. Then it is right on that op's own input."""
    for source, value in seen.inputs().items():
        for candidate in earlier[source].inputs().values() if source in earlier else ():
            if candidate.shape == value.shape and candidate.is_floating_point() == value.is_floating_point():
                found = check_op(seen, exact_op.with_input(value, candidate), fused=False)
                if not isinstance(found, str) and not found.over:
                    text = f"the op was removed: {op_of(seen.node)} gives the result for this op's input"
                    return Suspect(source, "graph_rewrite", text, 0.0, wrong=True)
    return None


def compiled_alone(seen: Observation, program: Program, executor: Executor) -> Observation | None:
    """The op on the same inputs, with no neighbours for the backend to combine it with."""
    node, parts = seen.node, parts_of(seen.node)
    ran = executor.run(*program.piece([node, *parts], parts or [node], seen.inputs()))
    if isinstance(ran, Stopped) or {type(each) for each in ran.outputs} != {Tensor}:
        return None
    by_index = dict(zip((part.args[1] for part in parts), ran.outputs, strict=False)) or {0: ran.outputs[0]}
    return replace(seen, results=tuple(by_index.get(index) for index in range(len(info(node).dtypes))))
