"""What the terminal and the page both say of a diagnosis, with repeats put together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from numerics._support.errors import counted
from numerics.diagnosis.names import abridged, pattern
from numerics.diagnosis.records import Culprit, Drift, Fix, FixedOp
from numerics.reporting.text import number, source

INTERRUPTED = "the search was stopped, and this is what it had found."


@dataclass(frozen=True)
class FaultGroup:
    """One fault at one source line, in every module that has it. The worst comes first."""

    culprits: Sequence[Culprit]

    @property
    def first(self) -> Culprit:
        return self.culprits[0]

    @property
    def op(self) -> str:
        if not self.first.op_type:
            return self.first.op
        more = len(self.culprits) - 1
        return f"{self.first.op_type} {self.first.node}" + (f" and {more} like it" if more else "")

    @property
    def modules(self) -> str:
        return listed(abridged(culprit.module for culprit in self.culprits))

    @property
    def title(self) -> str:
        count = len({culprit.module for culprit in self.culprits})
        where = f"{count} modules: {self.modules}" if count > 1 else f"module {self.modules}"
        return f"{self.first.cause} in {self.op}, {where}"

    @property
    def status(self) -> str:
        count, total = sum(culprit.confirmed for culprit in self.culprits), len(self.culprits)
        return "confirmed" if count == total else f"{count} of {total} confirmed" if count else "unconfirmed"


def listed(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def grouped(culprits: Iterable[Culprit]) -> list[FaultGroup]:
    """Without a source line, the place in a repeated module stands for one."""
    groups: dict[object, list[Culprit]] = {}
    for culprit in culprits:
        place = (culprit.file, culprit.line) if culprit.file else pattern(culprit.module) or culprit.node
        groups.setdefault((culprit.cause, culprit.op_type or culprit.op, place), []).append(culprit)
    return [FaultGroup(group) for group in groups.values()]


def kept_by_module(fix: Fix) -> list[tuple[str, list[FixedOp]]]:
    """Each module with its kept ops. Repeated modules that keep the same ops are one row."""
    own: dict[str, list[FixedOp]] = {}
    for op in fix.ops:
        own.setdefault(op.module, []).append(op)
    alike: dict[object, list[str]] = {}
    for name, ops in own.items():
        alike.setdefault((pattern(name), *((other.op, other.action) for other in ops)), []).append(name)
    return [(", ".join(abridged(names)), own[names[0]]) for names in alike.values()]


def fix_facts(fix: Fix) -> list[tuple[str, str]]:
    """Labelled sentences on what a fix costs, and on how far it was seen to hold."""
    facts = []
    if (cost := fix.cost) and (fix.modules or any(op.action != "eager" for op in fix.ops)):
        shares = (
            f"{_share(cost.weights)} of the weights and {_share(cost.multiplications)} of the multiplications"
        )
        facts.append(("cost", f"{shares} stay wide"))
    if fix.near_limit:
        near = max(fix.near_limit, key=lambda limit: limit.largest / limit.limit)
        at = f" at {source(near.file, near.line)}" if near.file else ""
        text = f"{near.op} in {near.module or '(root)'}{at} reaches {near.largest:,.5g} of {near.limit:,.5g}"
        others = f", as are {len(fix.near_limit) - 1} more near the limit" if len(fix.near_limit) > 1 else ""
        facts.append(("headroom", f"{text}, so it is kept wide too{others}"))
    if held := fix.held_out:
        text = f"{held.passed} of {counted(held.samples, 'sample')} kept out of the search passed"
        then = ("; the rest then joined it") if (held.passed < held.samples) else ""
        total = f"checked on {fix.samples} in all"
        facts.append(
            ("held out", f"{text}, with a relative L2 up to {number(held.relative_l2)}{then}; {total}")
        )
    if run := fix.patched:
        side = "inside" if run.adequate else "OUTSIDE"
        text = f"{side} the gate in eager, relative L2 {number(run.relative_l2)}"
        facts.append(("patch", f"{text}, and its weights take {_share(run.size)} of the uncast bytes"))
    return facts


def token_text(drift: Drift) -> str:
    if not (change := drift.first_token):
        return ("no token differs") if (drift.has_tokens) else ""
    got = "NaN" if change.actual is None else change.actual
    where = f"step {change.step} of row {change.row}"
    return f"the first token that differs is at {where}: {got} in place of {change.expected}"


def _share(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"
