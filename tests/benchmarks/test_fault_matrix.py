"""A seeded sample of the fault matrix."""

import pytest

pytest.importorskip("onnxruntime")
from benchmarks.fault_matrix import Case, result_of, sampled, standings


@pytest.mark.parametrize(("kinds", "count"), [("development", 60), ("held-out", 30), ("sound", 40)])
def test_no_large_fault_passes_and_no_sound_run_is_refused(kinds, count):
    found = standings(sampled(kinds, count, seed=0))
    assert [
        (case, result.reason) for case, standing, result in found if standing in ("MISSED", "ALARM")
    ] == []


def test_indices_that_differ_with_the_quantisers_left_out_are_the_exports_fault():
    result, _ = result_of(Case("index", "int8", "bias dropped", "file", seed=1))
    assert (result.verdict, result.blame) == ("fail", "export")


def test_a_quantised_mask_may_not_be_far_worse_on_a_second_call():
    result, _ = result_of(Case("mask", "float8_e4m3fn", "accumulates over calls", "callable"))
    assert (result.verdict, result.samples[0].verdict) == ("fail", "pass")
