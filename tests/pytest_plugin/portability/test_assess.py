import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
FLAGS = ("non-portable", "order-sensitive")


class Run(NamedTuple):
    rows: dict[str, dict]
    outcomes: set[tuple[str, str]]
    shown: str

    def of(self, file, key="portability"):
        return {name: row[key] for name, row in self.rows.items() if row["id"].startswith(f"test_{file}.py")}


def run(folder, files, *options):
    for name in files:
        shutil.copy(HERE / f"{name}.py", folder / f"test_{name}.py")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-rA", "--tb=line"]
    command += ["--numerics-json=out.json", "--numerics-backends=cpu", *options]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert "INTERNALERROR" not in process.stdout + process.stderr
    rows = json.loads((folder / "out.json").read_text())["tests"]
    outcomes = re.findall(r"^(PASSED|FAILED|ERROR|XFAIL|XPASS) \S+::test_(\S+)", process.stdout, re.M)
    by_name = {row["id"].rpartition("::test_")[2]: row for row in rows}
    return Run(by_name, set(outcomes), process.stdout)


def by_name(**names):
    return {name: word.replace("_", "-") for word, text in names.items() for name in text.split()}


def test_each_known_difference_is_flagged_and_its_near_miss_is_not(tmp_path):
    rows, source = run(tmp_path, ["rows"], "--numerics-portability").rows, (HERE / "rows.py").read_text()
    assert len(rows) == 2 * source.count("@both")

    def expected(name):
        if "[miss]" in name:
            return ["portable"]
        return ["unknown"] if "weak" in name else FLAGS

    assert {name: row for name, row in rows.items() if row["portability"] not in expected(name)} == {}
    assert {row["basis"] for row in rows.values()} == {"simulated"}
    assert rows["mean_order[hit]"]["portability"] == "order-sensitive"
    assert rows["cumsum[hit]"]["portability"] == rows["prod[hit]"]["portability"] == "non-portable"
    for name, row in rows.items():
        if "[hit]" in name:
            word = re.split(r"[_[]", name)[0]
            assert {"matmul": "mm"}.get(word, word) in row["op"]
            assert row["remedy"]
            assert row["evidence"]
    assert ".cumsum(0)" in source.splitlines()[rows["cumsum[hit]"]["line"] - 1]


MIXED = by_name(
    portable="untouched fixtures_and_random_numbers shared_first new_self last writes_to_its_parameter[x0] "
    "uses_up_a_fixture unmodelled complex only_shapes depthwise_convolution fills_a_dict "
    "checked_in_a_wide_teardown",
    non_portable="blame_among_bystanders shared_later reruns_left_no_trace backward expected_to_fail "
    "subtests a_case[cpu] a_case_and_more[cpu] unit cached cached_earlier checked_in_teardown read_by_numpy "
    "read_through_a_view read_through_shared_memory accepted",
    may_differ="small_convolution",
    unknown="flaky fails_anyway skipped in_a_thread dies_under_simulation needs_no_dispatch_mode custom_op "
    "unmodelled_to_the_last_bit unmodelled_signs reads_a_dict fills_a_dict_once after_the_one_that_gathered "
    "integer_product uneven_scale",
)
REASONS = {
    "flaky": "flaky",
    "unmodelled": "linalg_inv_ex.default is not modelled",
    "unmodelled_signs": "the signs, of aten._linalg_svd",
    "custom_op": "mixed.halved.default, which is not modelled",
    "reads_a_dict": "cumsum.default that was cached",
    "fills_a_dict_once": "may be cached",
    "after_the_one_that_gathered": "in its teardown",
    "ignores_the_shared_device": "does not use its suite's `DEVICE`",
    "flag_out_of_reach": "sets a precision flag only on a GPU",
}


SHARES_A_DEVICE = """
import torch
from test_on_a_gpu import DEVICE, last_of_cumsum

def test_uses_the_shared_device():
    assert last_of_cumsum(torch.ones(4096, 2, device=DEVICE).half()) == 4096

def test_ignores_the_shared_device():
    assert last_of_cumsum(torch.ones(4096, 2).half()) == 4096
"""


def test_verdicts_leave_outcomes_alone(tmp_path):
    (tmp_path / "test_shared.py").write_text(SHARES_A_DEVICE)
    found = run(tmp_path, ["mixed", "on_a_gpu"], "--numerics-portability")
    assert {each for each in found.outcomes if each[0] != "PASSED"} == {
        ("FAILED", "fails_anyway"),
        ("XFAIL", "expected_to_fail"),
        ("ERROR", "last"),
    }
    assert found.of("mixed") == MIXED
    assert found.of("on_a_gpu") == by_name(
        portable="left_on_the_cpu brought_back",
        non_portable="flag_left_alone made_on_the_device moved_to_the_device "
        "follows_another_tensor module_moved names_no_device",
        unknown="flag_in_a_fixture flag_in_the_test flag_turned_on flag_out_of_reach",
    )
    assert found.of("shared") == by_name(
        non_portable="uses_the_shared_device", unknown="ignores_the_shared_device"
    )
    assert found.rows["blame_among_bystanders"]["op"] == "aten.cumsum.default"
    for name, words in REASONS.items():
        assert words in found.rows[name]["reason"]
    assert "read in source: scan" in found.shown
    assert len(re.findall(r"\d+ non-portable", found.shown)) == 1

    log = (tmp_path / "log").read_text().splitlines()
    assert log.count("untouched") == log.count("only shapes") == 1
    assert log.count("setup") == log.count("teardown") > 1
    numbers = [line for line in log if line.startswith("numbers")]
    # The first run and two of other arithmetic draw alike. Each of three other streams does not.
    assert [numbers.count(line) for line in numbers] == [3, 3, 3, 1, 1, 1]


def test_a_test_is_portable_only_on_evidence(tmp_path):
    found = run(tmp_path, ["evidence"], "--numerics-portability")
    assert {outcome for outcome, _ in found.outcomes} == {"PASSED"}
    assert found.of("evidence") == by_name(
        non_portable="no_kernel no_kernel_for_shapes no_kernel_in_inference_mode no_sparse_kernel driver "
        "forbidden",
        unknown="golden_on_the_device "
        "driver_by_device rank_deficient rank_of_the_default_driver integer_shapes custom_shapes "
        "forbidden_in_a_case[cpu] disputed lucky_seed second_sign repeated_eigenvalue eigenvalue_order "
        "flag_by_monkeypatch golden golden_weights golden_dropout golden_fixture driver_in_a_script "
        "golden_after_another_draw",
        portable="falls_back kernel_left_on_the_cpu full_rank only_warned kernels_chosen_for_the_cpu "
        "any_stream repeatable cpu_generator golden_moved_to_the_device any_decomposition",
    )
    for name, op, words in [
        ("no_kernel", "aten.histogram.bin_ct", "has no CUDA kernel"),
        ("forbidden", "aten._adaptive_avg_pool2d_backward.default", "no deterministic CUDA kernel"),
    ]:
        assert found.rows[name]["op"] == op
        assert words in found.rows[name]["reason"]
        assert found.rows[name]["remedy"]
    assert "other random numbers" in found.rows["golden"]["reason"]
    assert found.rows["golden"]["op"] == "aten.randn.default"


def test_strict_fails_what_is_certain_and_not_accepted_on_a_worker(tmp_path):
    passing = ["accepted", "custom_op", "small_convolution", "untouched"]
    names = [f"test_mixed.py::test_{name}" for name in ("backward", *passing)]
    found = run(tmp_path, ["mixed"], "--numerics-strict", "-n", "1", *names)
    assert found.of("mixed") == {name: MIXED[name] for name in ("backward", *passing)}
    assert found.outcomes == {("FAILED", "backward"), *(("PASSED", name) for name in passing)}


def test_strict_choices_fails_what_may_differ_unless_a_conftest_rules_it_out(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import torch\nif torch.cuda.is_available():\n    torch.backends.cudnn.allow_tf32 = False"
    )
    (tmp_path / "test_flags.py").write_text("""
import torch, torch.nn.functional as F

def test_off():
    x, w = torch.randn(1, 3, 8, 8), torch.randn(4, 3, 3, 3)
    assert (F.conv2d(x, w) - F.conv2d(x.double(), w.double())).abs().max() < 1e-4

def test_on():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        test_off()
""")
    found = run(tmp_path, [], "--numerics-strict-choices")
    assert found.of("flags") == by_name(unknown="off on")
    assert found.outcomes == {("PASSED", "off"), ("PASSED", "on")}
    (tmp_path / "conftest.py").write_text("import torch\ntorch.backends.cudnn.allow_tf32 = False")
    found = run(tmp_path, [], "--numerics-strict-choices")
    assert found.of("flags") == by_name(portable="off", may_differ="on")
    assert found.outcomes == {("PASSED", "off"), ("FAILED", "on")}


def test_sensitivity(tmp_path):
    (tmp_path / "test_sums.py").write_text("""
import pytest, torch

@pytest.mark.parametrize("count", [8, 10_000])
def test_sum(count):
    x = torch.ones(count, dtype=torch.half)
    assert x.sum() == x.float().sum()

def test_shape():
    assert torch.ones(3, 2).sum(0).shape == (2,)

def test_no_sum():
    assert torch.ones(1).exp() > 2
""")
    found = run(tmp_path, [], "--numerics-sensitivity")
    assert found.of("sums", "sensitivity") == {
        "sum[8]": "insensitive",
        "sum[10000]": "sensitive",
        "shape": "not-applicable",
        "no_sum": "not-applicable",
    }
    assert {outcome for outcome, _ in found.outcomes} == {"PASSED"}
