"""A sample of benchmarks/misses.py: the subtlest faults, each on the case that is there to catch it."""

import pytest

from benchmarks.faults import FAULTS, Fault
from benchmarks.misses import JUDGES, inject
from suites.catalog import all_cases

BY_NAME = {fault.name: fault for faults in FAULTS.values() for fault in faults}
CASES = {case.id: case for case in all_cases()}


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("sum: 32 lanes of 16 bits", "sum/long-rows"),
        ("mm, bmm: 16-bit accumulator", "mm/long"),
        ("conv2d: TF32", "conv2d/padding"),
        ("avg_pool2d: count_include_pad", "avg_pool2d/padding-not-counted"),
        ("layer_norm: 1e-6 for 1e-5", "layer_norm/small-variance"),
        ("gelu: tanh for erf", "gelu/ranges"),
        ("exp: short series", "exp/ranges"),
        ("layer_norm: one pass", "layer_norm/offset"),
        ("cast to 16 bits: truncates", "to/bfloat16"),
        ("add: truncates its result", "add/chain"),
    ],
)
def test_a_fault_is_caught(fault, case):
    tally = inject([BY_NAME[fault]], [CASES[case]])
    assert tally.caught(BY_NAME[fault], "numerics")
    assert tally.rejected["numerics"] == 0


def test_a_fault_that_changes_nothing_is_not_caught():
    harmless = Fault("harmless", "mm", lambda op: op.run())
    tally = inject([harmless], [CASES["mm/long-cancelling"]])
    assert tally.tried["harmless"] == 3
    assert [tally.caught(harmless, judge) for judge in JUDGES] == [[], [], []]


def test_a_case_that_fails_anyway_catches_nothing():
    """One step of bfloat16 is more than the flat tolerance, so it rejects sound attention."""
    doubled = Fault("doubled", "softmax", lambda op: op.run() * 2)
    tally = inject([doubled], [CASES["attention/spelled-out"]])
    name = "attention/spelled-out-bfloat16"
    assert name in tally.caught(doubled, "numerics")
    assert name not in tally.caught(doubled, "flat")
