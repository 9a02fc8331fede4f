import pytest

from tests import doubles, faults
from tests.doubles import require

FAULTS = doubles.ROOT / "tests" / "faults.py"


@pytest.mark.parametrize("name", ["softplus_beta_ignored", "eps_add_removed", "buffer_overflow"])
def test_repros_are_small(cli, tmp_path, name):
    case, script = faults.CASES[name], tmp_path / "repro.py"
    require(case["backend"])
    run = cli(
        "diagnose",
        f"{FAULTS}:{name}",
        "--backend",
        case["backend"],
        "--dtype",
        case["dtype"],
        "--repro",
        script,
    )
    assert run.json["repro"] == str(script)
    assert script.read_text().count("torch.ops.aten.") <= 3
