"""From suspects to culprits, by mending them on the real backend."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from numerics.diagnosis.locate.suspects import Suspect, computes, consumers
from numerics.diagnosis.records import Culprit
from numerics.diagnosis.search.op_knobs import OpKnobs
from numerics.diagnosis.search.plans import FixRule, Plan
from numerics.diagnosis.search.search import Search
from numerics.model.program.nodes import info, is_control_flow, is_op, op_of
from numerics.model.program.program import Program
from numerics.reference.judge.ops import HIDDEN_OPS

_ONE_BY_ONE = 6
"""More wrong ops of one kind than this are confirmed together."""
_MOST_UNCONFIRMED = 5
_MOST_DIFFUSE = 3


def culprit(suspect: Suspect, confirmed: bool, effect: float | None = None) -> Culprit:
    node, details = suspect.node, info(suspect.node)
    place = op_of(node), details.module, details.file, details.line
    return Culprit(
        *place, suspect.cause, confirmed, suspect.evidence, node.name, effect, backward=details.backward
    )


def suspected(suspects: Sequence[Suspect]) -> tuple[Culprit, ...]:
    return tuple(culprit(suspect, False) for suspect in sorted(suspects, key=_likelihood))


def _likelihood(suspect: Suspect) -> tuple[bool, float]:
    """With no trial to go by, an op that was seen to be wrong comes before one that amplifies an error."""
    return not (suspect.wrong or suspect.out_of_range), -suspect.size


def _groups(suspects: Sequence[Suspect]) -> list[list[Suspect]]:
    kinds: dict[str, list[Suspect]] = {}
    for suspect in suspects:
        kinds.setdefault(op_of(suspect.node) if suspect.wrong else "", []).append(suspect)
    together = [group for kind, group in kinds.items() if kind and len(group) > _ONE_BY_ONE]
    return together + [[other] for other in suspects if not any(other in group for group in together)]


def _own_rules(group: Sequence[Suspect], plan: Plan) -> Plan:
    """The changes that mend these suspects themselves. A cast or a view is mended by its neighbours."""
    nodes = [suspect.node for suspect in group]
    nodes += [
        reader
        for suspect in group
        if not suspect.wrong and not computes(suspect.node)
        for reader in consumers(suspect.node)
    ]
    places = {replace(FixRule.of(node, ""), action="") for node in nodes}
    modules = {info(node).module for node in nodes}
    return frozenset(
        rule for rule in plan if (replace(rule, action="") in places if rule.op else rule.module in modules)
    )


def confirmed_culprits(search: Search, plan: Plan, known: Collection[str] = ()) -> tuple[list[Culprit], Plan]:
    """Leave each fault in while all others are mended. One that then does no harm is a bystander.

    Also gives the plan without the bystanders' changes. The `known` nodes are confirmed already.
    """
    suspects, trials = [*search.scan.suspects, *search.found_by_bisecting], search.trials
    settled = [suspect for suspect in suspects if suspect.node.name in known]
    suspects = [suspect for suspect in suspects if suspect.node.name not in known]
    found: list[tuple[Suspect, bool, float | None]] = []
    harmless: list[tuple[list[Suspect], Plan]] = []
    whole: set[Plan] = set()
    for group in _groups(sorted(suspects, key=lambda suspect: -suspect.size)):
        own = _own_rules(group, plan)
        if own and not any(rule.op for rule in own):
            if own in whole:  # One change to a module cannot tell its suspects apart, so the worst stands.
                continue
            whole.add(own)
        if own and not trials.may_try(plan - own):
            found += [(suspect, False, None) for suspect in group]
        elif own and (outcome := trials(plan - own)).passed:
            harmless.append((group, own))
        elif own:
            found += [
                (suspect, outcome.failed, outcome.error if outcome.failed else None) for suspect in group
            ]
    # Faults that are each too small to fail may still add up.
    if not trials(rest := plan.difference(*(own for _, own in harmless))).passed:
        rest, mended = plan, trials(plan).error
        for group, own in sorted(harmless, key=lambda entry: trials(plan - entry[1]).error):
            if (is_tried := trials.may_try(rest - own)) and trials(rest - own).passed:
                rest -= own
            else:
                effect = trials(plan - own).error
                is_shown = is_tried and trials(rest - own).failed and effect > mended
                found += [(suspect, is_shown, effect) for suspect in group]
    # An op that only a confirmed fault's own mend needs is part of that fault.
    parts = {node for suspect, confirmed, _ in found if confirmed for node in suspect.others}
    parts |= {node for suspect in settled for node in suspect.others}
    overflows = [suspect for suspect, confirmed, _ in found if confirmed and suspect.out_of_range]
    overflows += [suspect for suspect in settled if suspect.out_of_range]
    region = search.nearest_plan(overflows)
    parts |= {suspect.node for suspect, _, _ in found if search.widened([suspect.node]) & region}
    found = [
        entry for entry in found if entry[0].node not in parts or entry[0].out_of_range or entry[0].wrong
    ]
    found.sort(key=lambda entry: (not entry[1], -(entry[2] or 0), _likelihood(entry[0])))
    return [culprit(*entry) for entry in found], rest


def still_needed(culprits: list[Culprit], search: Search, fix: Plan) -> list[Culprit]:
    """Of wrong ops that were confirmed together, one that the passing `fix` leaves alone is a bystander."""
    groups = _groups([*search.scan.suspects, *search.found_by_bisecting])
    together = (suspect for group in groups if len(group) > 1 and _own_rules(group, fix) for suspect in group)
    idle = {suspect.node.name for suspect in together if not _own_rules([suspect], fix)}
    return [other for other in culprits if other.node not in idle]


def partly_confirmed(search: Search, before: float) -> list[Culprit]:
    """With no plan that passes, a suspect is confirmed if mending it alone halves the error."""
    found = []
    for group in _groups(sorted(search.scan.suspects, key=_likelihood)):
        plan = search.nearest_plan(group)
        helps = bool(plan) and search.trials.may_try(plan) and search.trials(plan).error < before / 2
        found += [culprit(suspect, helps) for suspect in group]
    confirmed = [other for other in found if other.confirmed]
    return confirmed or found[:_MOST_UNCONFIRMED]


def diffuse_culprits(program: Program, plan: Plan, trials: OpKnobs) -> list[Culprit]:
    """Where no op stands out, those whose rounding costs the most are the ones that the fix keeps."""
    nodes = {FixRule.of(node, ""): node for node in program.nodes if is_op(node)}
    found = []
    for rule in sorted(plan):
        own = [
            node
            for key, node in nodes.items()
            if key == replace(rule, action="") or (not rule.op and key.module == rule.module)
        ]
        if own and trials.may_try(plan - {rule}) and (outcome := trials(plan - {rule})).failed:
            node = next(filter(computes, own), own[0])
            cause, text = "accumulated_rounding", "no op stands out"
            if not rule.op:
                cause, text = "dtype_branch", f"the module's code takes another path in {program.dtype}"
            if flow := next(filter(is_control_flow, own), None):
                node, cause, text = flow, "control_flow", HIDDEN_OPS
            text += (
                f"; the error is {outcome.error:.2g} without this change, "
                f"and {trials(plan).error:.2g} with it"
            )
            found.append(culprit(Suspect(node, cause, text, 0.0), True, outcome.error))
    return sorted(found, key=lambda other: -(other.effect or 0))[:_MOST_DIFFUSE]
