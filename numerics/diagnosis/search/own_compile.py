"""A fault of `torch.compile` on the user's own code: which stage brings it in, and at which line."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from numerics._support.torch_internals.dynamo import CompileExclusions
from numerics.comparison.callers import exclusions_for
from numerics.comparison.calls import Calls
from numerics.comparison.checker import RunnerResult, check_calls
from numerics.diagnosis.locate.suspects import computes
from numerics.diagnosis.records import BY_HAND, Culprit, Diagnosis, Fix
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import Budget
from numerics.diagnosis.search.minimise import Knobs, Minimiser, Outcome
from numerics.diagnosis.search.plans import EAGER, FixRule, Plan, rules_for
from numerics.model.program.nodes import info, is_op, op_of
from numerics.model.runs import Run
from numerics.reference.judge.records import FAIL, PASS, Result
from numerics.runners.runner import Runner

CAUSE = "wrong_compile"
_STAGES = {"eager": "Dynamo", "aot_eager": "AOTAutograd"}
"""Each backend of `torch.compile` that stops early, with the last stage that it runs."""
_MOST_PLACES = 4


class CompileKnobs(Knobs[CompileExclusions]):
    """Lines and modules to leave uncompiled, and stages to leave out."""

    def __init__(self, calls: Calls, runner: Runner, budget: Budget) -> None:
        super().__init__(budget, runner.progress)
        self.calls, self._runner = calls, runner

    @classmethod
    def showing(cls, calls: Calls, judged: RunnerResult, budget: Budget) -> "CompileKnobs | None":
        """On few calls, which fail when compiled and only then. None if the compile is not to blame."""
        if not (isinstance(run := judged.checked.run, Run) and run.graphs):
            return None
        for fewer in calls.up_to(judged.call):
            knobs = cls(fewer, judged.runner, budget)
            if knobs([CompileExclusions(backend="off")]).passed and (fewer is calls or knobs([]).failed):
                return knobs
        return None

    def trial(self, chosen: frozenset[CompileExclusions]) -> Outcome:
        exclusions = CompileExclusions(
            frozenset().union(*(item.lines for item in chosen)),
            frozenset().union(*(item.modules for item in chosen)),
            next((item.backend for item in chosen if item.backend), None),
            frozenset().union(*(item.withheld for item in chosen)),
        )
        result = check_calls(self.calls, replace(self._runner, exclusions=exclusions), "").result
        return Outcome(result.verdict == PASS, math.inf if result.verdict == FAIL else math.nan)


def diagnose_compile(
    blank: Diagnosis,
    judged: RunnerResult,
    knobs: CompileKnobs,
    verify: Verifier,
    among: Sequence[fx.Node] = (),
) -> Diagnosis:
    """`among` are the ops to choose from, if not all."""
    result, runner, reference = judged.result, judged.runner, knobs.calls.first
    early = next((name for name in _STAGES if knobs([CompileExclusions(backend=name)]).failed), None)
    stage = _STAGES[early] if early else result.details.get("compiler", "the compile's backend")
    stopping = [CompileExclusions(backend=early)] if early else []
    # A place is one source line, or one module where only torch's own code calls its ops.
    places: dict[CompileExclusions, list[fx.Node]] = {}
    for node in among or filter(is_op, reference.prepared_for(runner).rewritten.program.nodes):
        places.setdefault(exclusions_for([node]), []).append(node)
    minimiser, is_searched = Minimiser(knobs, [*stopping, *places]), False
    if knobs(minimiser.kept).passed:
        # A break after a faulty line often hides the fault too, so later lines are given back first.
        list(minimiser.needed([[place] for place in reversed(places)]))
        is_searched = minimiser.finished
    left = [place for place in places if place in minimiser.kept]
    if knobs(left).passed and early != "eager" and (others := _hidden_by(left, [*places], stopping, knobs)):
        left, minimiser.kept = others, frozenset([*stopping, *others])
    if not knobs(left).passed:
        note = (
            f"{stage} brings the fault in, and no line was found to leave uncompiled: leave the whole model."
        )
        everything = Plan(FixRule.of_module(name, EAGER) for name in reference.source.modules())
        fix = _by_hand(verify(everything, False, reference, runner))
        return replace(blank, stage=stage, fix=fix, notes=(note,))
    evidence = f"{stage} brings the fault in, and it goes when this is left uncompiled"
    culprits = tuple(
        _culprit(node, is_shown and is_searched and place not in minimiser.unproven, evidence, result)
        for place in sorted(left, key=minimiser.unproven.__contains__)[:_MOST_PLACES]
        for node, is_shown in _blamed(places[place], minimiser.kept - {place}, knobs)
    )
    plan = rules_for((node for place in left for node in places[place]), EAGER)
    fix = _by_hand(verify(plan, is_searched and minimiser.is_minimal, reference, runner))
    note = "to deploy the fix, move that code into a function under @torch.compiler.disable."
    return replace(blank, stage=stage, culprits=culprits, fix=fix, notes=(note,))


def _hidden_by(
    left: list[CompileExclusions],
    places: list[CompileExclusions],
    stopping: list[CompileExclusions],
    knobs: CompileKnobs,
) -> list[CompileExclusions]:
    """The lines that are wrong, if those `left` only hide them, as a break in a loop does."""
    uncut = {place: CompileExclusions(withheld=place.lines) for place in places if place.lines}
    if (
        len(uncut) < 2
        or not uncut.keys() >= set(left)
        or not knobs([*stopping, *map(uncut.__getitem__, left)]).failed
    ):
        return []
    minimiser = Minimiser(knobs, [*stopping, *uncut.values()])
    if not knobs(minimiser.kept).passed:
        return []
    list(minimiser.needed([[item] for item in uncut.values()]))
    found = [place for place, item in uncut.items() if item in minimiser.kept]
    return found if minimiser.finished and knobs(found).passed else []


def _by_hand(fix: Fix) -> Fix:
    return replace(fix, deployed_by=BY_HAND) if fix.verified else fix


def _blamed(
    place: list[fx.Node], others: frozenset[CompileExclusions], knobs: CompileKnobs
) -> list[tuple[fx.Node, bool]]:
    """An op for each module that must leave the line uncompiled, and whether a trial showed that."""
    owners = {
        CompileExclusions(modules=frozenset([info(node).module])): node
        for node in sorted(place, key=computes)
    }
    minimiser = Minimiser(knobs, [*others, *owners])
    if len(owners) > 1:
        list(itertools.islice(minimiser.needed([[owner] for owner in owners]), _MOST_PLACES))
    kept = [owner for owner in owners if owner in minimiser.kept] or [*owners]
    return [(owners[owner], owner not in minimiser.unproven) for owner in kept[:_MOST_PLACES]]


def _culprit(node: fx.Node, confirmed: bool, evidence: str, result: Result) -> Culprit:
    place = op_of(node), info(node).module, info(node).file, info(node).line
    return Culprit(*place, CAUSE, confirmed, evidence, node.name, result.relative_l2)
