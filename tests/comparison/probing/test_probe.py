import pytest

from examples.models import large_mean
from numerics import compare
from tests.doubles import probed, require


@pytest.mark.parametrize("order", ["sequential", "pairwise", "blocked"])
@pytest.mark.parametrize(
    ("dtype", "accumulate"),
    [("float32", "float32"), ("float16", "float16"), ("bfloat16", "float32"), ("float32", "float64")],
)
def test_probing_a_simulation_gives_its_policy_back(cli, model_policy, dtype, accumulate, order):
    rows = probed(cli, f"sim:{model_policy(f'{accumulate = }{chr(10)}{order = }')}", "--dtype", dtype)
    assert len(rows) == 11
    for (op, _), row in rows.items():
        hidden = any(word in op for word in ("var", "softmax", "norm"))
        visible = not hidden or (accumulate == dtype and (dtype == "float32" or order == "sequential"))
        assert (row["accumulate"], row["order"]) == (accumulate, order if visible else "unknown"), op
        assert visible or row["note"]


def test_a_narrow_accumulator_fails_the_policy_and_a_wide_one_is_noted(cli):
    run = cli("probe", "--backend", "cpu", "--op", "var", "--dtype", "float32", "--policy", "default")
    assert (run.status, "wider than required" in run.out) == (0, True)
    options = ["--backend", "sim:pytorch-cuda", "--op", "cumsum", "--dtype", "half"]
    assert (cli("probe", *options).status, cli("probe", *options, "--policy", "default").status) == (0, 1)
    assert cli("probe", "--op", "summ").status == 2


def test_the_policy_probed_from_mlir_gives_its_wrong_mean(cli, tmp_path):
    require("mlir")
    path = tmp_path / "mlir.toml"
    cli("probe", "--backend", "mlir", "--op", "mean", "--dtype", "float32", "--write-policy", path)
    comparison = compare(*large_mean(), backends=["mlir", f"sim:{path}"])
    assert [each.verdict for each in comparison.results] == ["fail", "fail"]
    assert comparison.pairs[0].max_abs_error == 0
