"""How many kinds of small fault the suites catch, beside two fixed tolerances on the same cases.

Run: python benchmarks/misses.py [PATTERN]

Each fault is a backend, and runs the suite cases that use its op, apart from the whole models. A judge
catches it by rejecting a case that it accepts without the fault. All three compare with the float64 truth.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from numerics._support.formats.precision import Precision
from numerics.comparison.check import check_reference
from numerics.model.source import open_source

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.faults import FAULTS, Fault
from numerics.comparison.reference import Reference
from numerics.comparison.request import Request
from numerics.model.program.nodes import op_of
from numerics.model.program.state import contained
from numerics.model.target import Target
from numerics.reference.judge.records import FAIL, PASS
from suites.cases import Case
from suites.catalog import all_cases

PEERS: dict[str, dict[str, Any]] = {"assert_close": {}, "flat": {"rtol": 1e-3, "atol": 1e-7}}
JUDGES = ("numerics", *PEERS)
TARGET = 0.95


@dataclass
class Tally:
    results: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    """How many fault-free results each judge rejects."""
    tried: Counter[str] = field(default_factory=Counter)
    catches: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """The cases that catch a fault, by its name and the judge's."""

    def caught(self, fault: Fault, judge: str) -> list[str]:
        return self.catches.get((fault.name, judge), [])


def _close(actual: Tensor, truth: Tensor, tolerance: dict[str, Any]) -> bool:
    if not actual.is_floating_point():
        return torch.equal(actual, truth.to(actual.dtype))
    try:
        torch.testing.assert_close(actual, truth.to(actual.dtype), equal_nan=True, **tolerance)
    except AssertionError:
        return False
    return True


def _rejecting(reference: Reference, backend: str | Callable[..., Any], name: str) -> set[str]:
    checked = check_reference(reference, Request.of(backend, policy="default").runners[0], name)
    result, outputs = checked.result, checked.outputs()
    if result.stage != "compare":
        raise RuntimeError(f"{name} did not run: {result.reason}")
    truths = reference.truth.outputs
    peers = {
        peer
        for peer, tolerance in PEERS.items()
        if not all(_close(value, truths[key].value, tolerance) for key, value in outputs.items())
    }
    # Inconclusive is a false alarm without a fault, and no catch with one.
    ours = result.verdict != PASS if backend == "cpu" else result.verdict == FAIL
    return peers | ({"numerics"} if ours else set())


def inject(faults: list[Fault], cases: Iterable[Case]) -> Tally:
    tally = Tally()
    for case, dtype in ((each, dtype) for each in cases for dtype in each.dtypes):
        name = f"{case.id}-{dtype}"
        with contained(0):
            reference = Reference(open_source(Target.checked(*case.sample(dtype)), Precision(dtype), 0))
            ops = {op_of(node) for node in reference.source.original.ops()}
            present = [fault for fault in faults if any(map(fault.touches, ops))]
            if not present:
                continue
            anyway = _rejecting(reference, "cpu", name)
            tally.results += 1
            tally.rejected.update(anyway)
            for fault in present:
                tally.tried[fault.name] += 1
                for judge in _rejecting(reference, fault.backend(), f"{name} with {fault.name}") - anyway:
                    tally.catches.setdefault((fault.name, judge), []).append(name)
    return tally


def main(pattern: str = "") -> int:
    kinds = {kind: [each for each in some if re.search(pattern, each.name)] for kind, some in FAULTS.items()}
    faults = [fault for each in kinds.values() for fault in each]
    if not faults:
        print(f"No fault's name matches {pattern!r}. They are in benchmarks/faults.py.", file=sys.stderr)
        return 2
    tally = inject(faults, (case for case in all_cases() if case.is_plain and not case.needs))

    def row(label: str, cells: Iterable[object], note: str = "") -> None:
        print(f"{label:42}{''.join(f'{cell!s:>14}' for cell in cells)}  {note}".rstrip())

    def caught(some: list[Fault]) -> list[int]:
        return [sum(bool(tally.caught(fault, judge)) for fault in some) for judge in JUDGES]

    row("Results that catch the fault", ("tried", *JUDGES), "first catch")
    for fault in faults:
        counts = [len(tally.caught(fault, judge)) for judge in JUDGES]
        row(
            fault.name,
            (tally.tried[fault.name], *counts),
            next(iter(tally.caught(fault, "numerics")), "MISSED"),
        )
    row("\nFaults caught".ljust(43), ("of", *JUDGES))
    for kind, some in kinds.items():
        row(kind, (len(some), *caught(some)))
    row("All", (len(faults), *(f"{count} ({count / len(faults):.0%})" for count in caught(faults))))
    row("Fault-free results rejected", (tally.results, *(tally.rejected[judge] for judge in JUDGES)))
    return int(caught(faults)[0] < TARGET * len(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
