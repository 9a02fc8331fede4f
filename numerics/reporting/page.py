"""A diagnosis as one offline HTML page, with no script in it."""

import functools
import linecache
from dataclasses import dataclass, field

from numerics._support.formats.floats import FORMATS
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.reporting import charts, findings
from numerics.reporting.diagnosis import against
from numerics.reporting.templates import rendered
from numerics.reporting.text import source

_CONTEXT = 3


@dataclass
class Branch:
    """A module, with the worst of what is inside it."""

    ops: int = 0
    error: float = 0.0
    largest: float = 0.0
    guilty: bool = False
    causes: list[str] = field(default_factory=list)
    children: dict[str, "Branch"] = field(default_factory=dict)

    def path(self, module: str) -> list["Branch"]:
        branches = [self]
        for part in filter(None, module.split(".")):
            branches.append(branches[-1].children.setdefault(part, Branch()))
        return branches


def _tree(diagnosis: Diagnosis) -> Branch:
    root = Branch()
    for step in diagnosis.steps:
        for branch in root.path(step.module):
            branch.ops += 1
            branch.error, branch.largest = max(branch.error, step.error), max(branch.largest, step.largest)
    for culprit in diagnosis.culprits:
        for branch in (path := root.path(culprit.module)):
            branch.guilty = True
        path[-1].causes.append(culprit.cause)
    return root


def _listing(culprit: Culprit, shown: set[tuple[str, int]]) -> list[tuple[int, str]]:
    """The source around its line, unless that has been `shown`."""
    if culprit.file is None or culprit.line is None or (culprit.file, culprit.line) in shown:
        return []
    shown.add((culprit.file, culprit.line))
    numbers = range(max(culprit.line - _CONTEXT, 1), culprit.line + _CONTEXT)
    return [
        (number, text.rstrip()) for number in numbers if (text := linecache.getline(culprit.file, number))
    ]


def diagnosis_page(diagnosis: Diagnosis) -> str:
    steps, (result,) = diagnosis.steps, diagnosis.results
    form = FORMATS.get(result.dtype, FORMATS["float32"])  # A quantised result has no steps to draw.
    sizes = [size for step in steps if step.dtype == form.name for size in (step.largest, step.smallest)]
    # A limit that is far from every value would only flatten the chart.
    near = charts.Axes.around(len(steps), sizes, 600)
    limits = [
        (f"{form.name} {name}", value)
        for name, value in (("max", form.max), ("smallest normal", form.smallest_normal))
    ]
    shown = [
        (name, value)
        for name, value in limits
        if 10.0 ** (near.low - 6) < value < 10.0 ** min(near.high + 6, 308)
    ]
    place = {step.node: index for index, step in enumerate(steps)}
    groups = findings.grouped(diagnosis.culprits)
    return rendered(
        "diagnosis.html.j2",
        diagnosis=diagnosis,
        result=result,
        charts=charts,
        errors=charts.Axes.around(len(steps), [form.roundoff / 10, 1.0, *(step.error for step in steps)]),
        ranges=charts.Axes.around(len(steps), [*sizes, *(value for _, value in shown)]),
        limits=limits,
        shown_limits=shown,
        form=form,
        marks=[
            (rank, place[culprit.node])
            for rank, group in enumerate(groups, start=1)
            for culprit in group.culprits
            if culprit.node in place
        ],
        groups=groups,
        findings=findings,
        against=against,
        is_pair=any(step.target_error is not None for step in steps),
        tree=_tree(diagnosis),
        listing=functools.partial(_listing, shown=set()),
        source=source,
    )
