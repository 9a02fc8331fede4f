"""The coverage of a program: that of each of its graphs, and their sums."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from numerics.comparison.coverage.ranking import run_coverage
from numerics.comparison.coverage.records import Coverage
from numerics.comparison.request import Request
from numerics.model.target import Target
from numerics.model.watching.components import WatchedProgram
from numerics.model.watching.graphs import graphs_of
from numerics.reference.judge.records import INCONCLUSIVE, worst_verdict

_SUMS = "segments", "segments_after_decomposing", "compiled_ops", "total_ops"


def program_coverage(program: WatchedProgram, request: Request, case: str) -> Coverage:
    """The policy's limits hold for each graph. Where one has no figures, neither has the whole."""
    backend, dtype = request.single("coverage").backend, request.precision.dtype
    blank = Coverage(case, backend.name, dtype or "unknown", request.policy.name, request.seed, INCONCLUSIVE)
    with request.working():
        graphs = list(graphs_of(program, request.modules, dtype, request.seed))
    parts = tuple(
        replace(run_coverage(graph, request, case), module=name)
        if isinstance(graph, Target)
        else replace(blank, module=name, reason=graph)
        for name, graph in graphs
    )
    verdict = worst_verdict(part.verdict for part in parts)
    worst = next(part for part in parts if part.verdict == verdict)
    whole = replace(blank, dtype=parts[0].dtype, verdict=verdict, components=parts)
    whole = replace(
        whole, reason=worst.reason and _of(worst, worst.reason), backend_versions=backend.versions()
    )
    return whole if any(part.segments is None for part in parts) else _with_sums(whole, parts)


def _with_sums(whole: Coverage, parts: Sequence[Coverage]) -> Coverage:
    return replace(
        whole,
        basis=parts[0].basis,
        method=parts[0].method,
        falls_back=parts[0].falls_back,
        unsupported=dict(sum((Counter(part.unsupported) for part in parts), Counter())),
        ranking=tuple(gap for part in parts for gap in part.ranking),
        lowered={op: made for part in parts for op, made in part.lowered.items()},
        violations=tuple(_of(part, text) for part in parts for text in part.violations),
        **{name: sum(getattr(part, name) for part in parts) for name in _SUMS},  # type: ignore[arg-type]
    )


def _of(part: Coverage, text: str) -> str:
    return f"{part.module}: {text}" if part.module else text
