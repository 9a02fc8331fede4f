"""A fault of `torch.compile` on the user's own code: which stage brings it in, and at which line."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import fx

from numerics._support.halving import holdouts
from numerics._support.torch_internals.dynamo import Restraint
from numerics.comparison.caller import restraint_for
from numerics.comparison.calls import Turns
from numerics.comparison.tally import Judged, check_turns
from numerics.diagnosis.locate.suspects import computes
from numerics.diagnosis.records import Culprit, Diagnosis
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.limits import TrialAllowance
from numerics.diagnosis.search.plans import EAGER, Mend, Plan, mends
from numerics.model.program.nodes import info, is_op, op_of
from numerics.reference.judge.records import FAIL, PASS, Result
from numerics.runners.runner import Executor

CAUSE = "wrong_compile"
_STAGES = {"eager": "Dynamo", "aot_eager": "AOTAutograd"}
"""Each backend of `torch.compile` that stops early, with the last stage that it runs."""
_MOST_PLACES = 4
Place = list[fx.Node]
"""The ops of one source line, or of one module where torch's own code calls them."""


class CompileTrials:
    """The comparison's calls again, with something taken away from the compile."""

    def __init__(self, turns: Turns, executor: Executor, allowance: TrialAllowance) -> None:
        self.turns, self._executor, self.allowance = turns, executor, allowance
        self._results: dict[Restraint, Result] = {}

    @classmethod
    def showing(cls, turns: Turns, judged: Judged, allowance: TrialAllowance) -> "CompileTrials | None":
        """On few calls, which fail when compiled and only then. None if the compile is not to blame."""
        for fewer in turns.up_to(judged.turn):
            trials = cls(fewer, judged.executor, allowance)
            if trials.passes(Restraint(backend="off")) and (fewer is turns or trials.fails(Restraint())):
                return trials
        return None

    def passes(self, restraint: Restraint) -> bool:
        return self._result(restraint).verdict == PASS

    def fails(self, restraint: Restraint) -> bool:
        return self._result(restraint).verdict == FAIL

    def _result(self, restraint: Restraint) -> Result:
        if restraint not in self._results:
            self._executor.progress(f"trial {len(self._results) + 1} of torch.compile")
            judged = check_turns(self.turns, [replace(self._executor, restraint=restraint)], "")[0]
            self._results[restraint] = judged[0].result
        return self._results[restraint]


def diagnose_compile(
    blank: Diagnosis, judged: Judged, trials: CompileTrials, verify: Verifier, among: Sequence[fx.Node] = ()
) -> Diagnosis:
    """`among` are the ops to choose from, if not all."""
    result, executor = judged.result, judged.executor
    early = next((each for each in _STAGES if trials.fails(Restraint(backend=each))), None)
    stage = _STAGES[early] if early else result.details.get("compiler", "the compile's backend")
    subject = trials.turns.first
    ops = list(among or filter(is_op, subject.prepared_for(executor)[0].program.nodes))

    def passes(nodes: Iterable[fx.Node], backend: str | None = early) -> bool:
        return trials.passes(replace(restraint_for(nodes), backend=backend))

    places, is_minimal = _places(ops), False
    if passes(ops):
        places, is_minimal = _needed(places, trials, early)
    left = [node for place in places for node in place]
    if not passes(left, None):
        note = (
            f"{stage} brings the fault in, and no line was found to leave uncompiled: leave the whole model."
        )
        everything = Plan(Mend.of_module(name, EAGER) for name in subject.source.modules())
        return replace(blank, stage=stage, fix=verify(everything, False, subject, executor), notes=(note,))
    evidence = f"{stage} brings the fault in, and it goes when this is left uncompiled"
    blamed = (_blamed(place, places, trials, early) for place in places[:_MOST_PLACES])
    culprits = tuple(_culprit(node, is_minimal, evidence, result) for node in itertools.chain(*blamed))
    fix = verify(mends(left, EAGER), is_minimal, subject, executor)
    note = "to deploy the fix, move that code into a function under @torch.compiler.disable."
    return replace(blank, stage=stage, culprits=culprits, fix=fix, notes=(note,))


def _places(ops: Sequence[fx.Node]) -> list[Place]:
    places: dict[Restraint, Place] = {}
    for node in ops:
        places.setdefault(restraint_for([node]), []).append(node)
    return list(places.values())


def _needed(places: list[Place], trials: CompileTrials, backend: str | None) -> tuple[list[Place], bool]:
    """Compile more and more while it passes. Gives what must stay out, and whether the trials sufficed."""
    left, allowed = list(places), True

    def compiles_well(group: Sequence[Place]) -> bool:
        nonlocal left, allowed
        rest = [each for each in left if each not in group]
        allowed = allowed and trials.allowance.take()
        restraint = replace(restraint_for(itertools.chain(*rest)), backend=backend)
        if allowed and rest and trials.passes(restraint):
            left = rest
        return left is rest or not allowed

    # A break after a faulty line often hides the fault too, so later lines are given back first.
    list(holdouts(places[::-1], compiles_well))
    return left, allowed


def _blamed(place: Place, places: list[Place], trials: CompileTrials, backend: str | None) -> list[fx.Node]:
    """An op for each module that must leave the line uncompiled, since many may share one line."""
    ranked = sorted(place, key=computes)
    owners = {info(node).module: node for node in ranked}
    others = restraint_for(node for each in places if each is not place for node in each)
    left = set(owners)

    def compiles_well(group: Sequence[str]) -> bool:
        rest = left.difference(group)
        restraint = Restraint(others.lines, others.modules | rest, backend)
        if passed := bool(rest) and (not trials.allowance.take() or trials.passes(restraint)):
            left.difference_update(group)
        return passed

    return [owners[name] for name in itertools.islice(holdouts([*owners], compiles_well), _MOST_PLACES)]


def _culprit(node: fx.Node, confirmed: bool, evidence: str, result: Result) -> Culprit:
    place = op_of(node), info(node).module, info(node).file, info(node).line
    return Culprit(*place, CAUSE, confirmed, evidence, node.name, result.relative_l2)
