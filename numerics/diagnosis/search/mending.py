"""From a scan to a fix that holds on every sample, with headroom."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from numerics.comparison.reference import NoReferenceError, Reference
from numerics.diagnosis.deploy.all_wide import is_all_wide
from numerics.diagnosis.deploy.costs import cost_of
from numerics.diagnosis.locate.culprits import confirmed_culprits, diffuse_culprits, still_needed
from numerics.diagnosis.locate.node_names import named_culprits
from numerics.diagnosis.records import Culprit, Fix, NearLimit
from numerics.diagnosis.search.fixes import Verifier
from numerics.diagnosis.search.headroom import Peaks, in_overflowing_streams, near_the_limit
from numerics.diagnosis.search.other_samples import OtherSamples
from numerics.diagnosis.search.plans import EAGER, FixRule, Plan, rules_for
from numerics.diagnosis.search.search import Search
from numerics.diagnosis.search.shrinking import ROOMY, smallest
from numerics.model.program.nodes import info

_MOST_JOINED = 8
"""Each costs a scan, a search and a check on every sample."""
_TIGHT = 0.8
"""A plan that uses this share of the gate has only nudged the error under it."""

SearchOpener = Callable[[Reference, Search, Plan], Search | None]
"""Opens a search on one more sample, on which the plan fails. None where no trial shows that."""


@dataclass(frozen=True)
class SearchResult:
    """A plan that passes on the samples of a search, and the culprits behind it."""

    plan: Plan
    culprits: tuple[Culprit, ...]
    minimal: bool
    near_limit: tuple[NearLimit, ...]


@dataclass(frozen=True)
class VerifiedFix:
    """A search's result once it has been checked on every sample."""

    found: SearchResult
    fix: Fix
    notes: list[str]


def find_fix(
    search: Search,
    others: OtherSamples,
    tell: Callable[[Sequence[Culprit]], None],
    before: SearchResult | None = None,
) -> SearchResult | None:
    """The culprits and the plan for the search's samples. `before` has those for all but its latest."""
    if (plan := search.passing_plan()) is None:
        return None
    trials, structures = search.trials, search.structures
    known = before.culprits if before else ()
    culprits, plan = confirmed_culprits(search, plan, {culprit.node for culprit in known})
    tell((*known, *culprits))
    evident = search.evident() | (before.plan if before else Plan())
    wrong = rules_for(
        (suspect.node for suspect in search.scan.suspects if suspect.cause == "wrong_kernel"), EAGER
    )
    tight = trials(plan).error > _TIGHT * trials.gate and all(rule.action != EAGER for rule in plan)
    roomy = plan | search.widened(search.program.nodes[:-1]) if tight else plan
    minimal = False

    def serves(wider: Plan) -> bool:
        """Room for other inputs is not worth giving the dtype up for."""
        return trials(wider).passed and (
            wider == plan or not is_all_wide(trials.program(wider), trials.unmended)
        )

    if roomy != plan and trials(roomy).passed and trials(roomy).error <= ROOMY * trials.gate:
        roomy, minimal = smallest(roomy, trials, structures, evident, wrong)
    plan, minimal = (
        (roomy, True) if minimal and serves(roomy) else smallest(plan, trials, structures, evident, wrong)
    )
    culprits = [*known, *still_needed(culprits, search, plan)]
    culprits = culprits or diffuse_culprits(search.program, plan, trials)
    whole = structures.for_any_length(structures.spread(plan))
    safe, near = _with_precautions(whole, search, others.peaks)
    if not serves(safe):
        safe, near = whole if serves(whole) else plan, ()
    return SearchResult(safe, tuple(culprits), minimal, near)


def _with_precautions(plan: Plan, search: Search, elsewhere: Peaks) -> tuple[Plan, tuple[NearLimit, ...]]:
    """Also keep wide what comes close to its dtype's limit, and the whole of a stream that passes it."""
    near = near_the_limit(search.program, search.scan, elsewhere)
    places = {replace(rule, action="") for rule in plan if rule.action != EAGER}
    bare = [n for n in near if not places & {FixRule.of(n, ""), FixRule.of_module(info(n).module, "")}]
    structures = search.structures
    streams = search.kept_in_range(in_overflowing_streams(search.program, search.scan, structures))
    if not (bare or streams):
        return plan, ()
    wider = plan.union(*map(structures.members, streams), search.kept_in_range(bare))
    safe = structures.for_any_length(structures.spread(wider))
    # A module that is kept whole takes its wide branch, where the narrow one's ops would match nothing.
    whole = {rule.module for rule in safe if not rule.op and rule.action != EAGER}
    safe = Plan(rule for rule in safe if rule in plan or not (rule.op and rule.module in whole))
    return safe, tuple(near[node] for node in bare)


def fix_for_all(
    found: SearchResult,
    search: Search,
    verify: Verifier,
    others: OtherSamples,
    join: SearchOpener,
    tell: Callable[[SearchResult, Fix], None],
) -> VerifiedFix:
    """Check the plan on every sample, and search again with each one that fails."""
    reference, first = search.trials.reference, search
    runner = search.trials.runner.plain()
    fix, judged = verify.checked(found.plan, found.minimal, reference, runner)
    tell(found, fix)
    others.add(judged)
    for failing in itertools.islice(iter(others.next_failure, None), _MOST_JOINED):
        try:
            wider = join(failing, search, found.plan)
        except NoReferenceError:
            continue
        if wider and (better := find_fix(wider, others, lambda _: None, found)):
            # Another sample may have another trace, in which the same names mean other ops.
            new = named_culprits(better.culprits[len(found.culprits) :], wider.program)
            found, search = replace(better, culprits=(*found.culprits, *new)), wider
            fix, judged = verify.checked(found.plan, found.minimal, reference, runner)
            tell(found, fix)
            others.add(judged)
    after = reference.prepared_for(judged.runner).rewritten.program
    cost = cost_of(found.plan, first.program, after, first.scan.multiplications)
    fix = replace(
        fix, cost=cost, near_limit=found.near_limit, samples=others.count(), held_out=others.held_out
    )
    return VerifiedFix(found, fix, others.notes())
