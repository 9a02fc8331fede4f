"""Programs written against commit 455e7f9, with every public name, argument and flag. Cut none of them."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import numerics

from .stored import models
from .test_stored_files import STORED

RESULT = """case backend dtype ran_dtype verdict reason stage basis cosine relative_l2 max_abs_error max_ulp
tolerance_used outputs ops applied details versions seconds"""


def has(record, names):
    return all(hasattr(record, name) for name in names.split())


def test_compare():
    def backend(graph_module, example_inputs):
        return graph_module

    model, args, kwargs = models.sound()
    options = {"dtype": torch.float16, "policy": "default", "case": "net", "seed": 1, "timeout": 60}
    found = numerics.compare(
        model=model, args=args, kwargs=kwargs, backends=["cpu", backend], per_op=True, **options
    )
    assert found
    assert (found.case, found.seed, found.verdict, found.policy) == ("net", 1, "pass", "default")
    assert has(found, "results pairs unclassified warnings")
    assert all(has(result, RESULT) for result in found.results)
    assert has(found.pairs[0], "first second output cosine relative_l2 max_abs_error")
    output, op = found.results[0].outputs[0], found.results[0].ops[0]
    assert has(output, "name verdict reason measurement conformant adequate tolerance_used")
    assert has(op, "node op op_class dtype module file line verdict tolerance tolerance_used reason")
    with pytest.raises(numerics.NumericsError):
        numerics.compare(model, args, kwargs, backends="no-such-backend")


def test_diagnose_and_apply_policy(tmp_path):
    model, args, kwargs = models.overflowing()
    options = {"backend": "cpu", "dtype": "float16", "policy": None, "case": "net", "seed": 0, "timeout": 60}
    found = numerics.diagnose(
        model=model, args=args, kwargs=kwargs, memory_budget=64, search_time=60, **options
    )
    assert (found.verdict, found.culprits[0].cause, found.fix.verified) == ("fail", "overflow", True)
    assert has(found, "results steps notes repro warnings")
    assert has(found.culprits[0], "op module file line confirmed evidence effect node")
    assert has(found.fix, "ops modules minimal after")
    (tmp_path / "fix.toml").write_text(found.fix.policy)
    fixed = numerics.apply_policy(
        model=model, args=args, policy=tmp_path / "fix.toml", dtype="float16", kwargs=kwargs, backend="cpu"
    )
    assert numerics.measure(fixed(*args, **kwargs)["y"], model(*args, **kwargs)["y"]).relative_l2 < 1e-2


def test_lint():
    model, args = models.unfused()
    options = {"backend": "cpu", "dtype": "float16", "policy": "default", "seed": 0, "timeout": 60}
    report = numerics.lint(model=model, args=args, kwargs={}, baseline=None, case="log", **options)
    assert not report
    assert [(each.rule, each.target) for each in report.findings] == [("unfused-log", "log")]
    assert has(report, "verdict suppressed baselined unused_suppressions unchecked graphs notes fixed")


@pytest.mark.parametrize(
    "name", ["set_accumulation", "integer_arange", "resolve_zero_dim", "decompose_norms"]
)
def test_passes(name):
    def rewrite(program):
        return getattr(numerics.passes, name)(program=program, policy="default", backend="cpu")

    found = numerics.verify_pass(
        model=torch.nn.LayerNorm(8),
        args=(models.ramp(4, 8),),
        rewrite=rewrite,
        kwargs={},
        dtype="float32",
        policy="default",
        dynamic_shapes=({0: torch.export.Dim.AUTO},),
        takes="exported_program",
        seed=0,
    )
    assert found
    assert found.changed == (name == "decompose_norms")
    assert has(found, "verdict reason stage outputs findings")


def test_tensors_policies_and_simulations():
    x = models.ramp(4, 8)
    numerics.assert_close(
        actual=x.sum(1), expected=x.double().sum(1), op="aten.sum", args=(x, [1]), kwargs={}, policy="default"
    )
    found = numerics.measure(actual=x + 1, expected=x)
    assert found.max_abs_error == 1
    assert has(found, "cosine relative_l2 max_ulp worst")
    policy = numerics.load_policy("default")
    decision = policy.accumulation("mean", "float16", backend="cpu", module="norm")
    assert (decision.value, decision.origin.file) == ("float32", "policies/default.toml")
    assert policy.tolerance("mean", "float16", backend="cpu", module="norm").origin
    with numerics.simulate(policy="pytorch-cuda", gpu="a100", choices=(), seed=0) as simulation:
        assert torch.ones(4096, 2, dtype=torch.float16).cumsum(0)[-1, 0] == 2048
    assert simulation.evidence
    assert not simulation.unmodelled
    ones = torch.ones(1, 4)
    dot = numerics.simulation.tensor_core_dot(
        a=ones, b=ones, c=ones[:, 0], gpu="a100", input="fp16", output="fp32"
    )
    assert dot.tolist() == [5]
    assert numerics.__version__


SHARED = "--dtype float16 --policy default --seed 1 --timeout 60"
COMMANDS = {
    "backends": (0, "backends"),
    f"compare models.py:sound -b cpu --backend sim:tensorrt --per-op --inputs x.npy --record r {SHARED} -v": (
        0,
        "verdict results pairs unclassified warnings",
    ),
    f"diagnose models.py:overflowing --backend cpu {SHARED} --fix f.toml --repro r.py --html d.html "
    "--memory-budget 64 --search-time 60": (1, "verdict results culprits fix steps notes repro"),
    "diagnose models.py:sound -b cpu --inputs x.npy": (0, "verdict"),
    f"lint models.py:unfused --backend cpu {SHARED} --inputs x.npy --write-baseline b.json --sarif s.sarif "
    "--fix f.pt2 --github": (0, "verdict findings suppressed baselined graphs fix"),
    "lint models.py:unfused -b cpu --dtype float16 --baseline lint-baseline.json --no-github": (0, "fixed"),
    f"coverage models.py:sound --backend cpu --inputs x.npy {SHARED}": (0, "unsupported segments"),
    f"shapes models.py:sound --backend cpu --vary rows=2,3 --dynamic --cache c {SHARED}": (
        0,
        "verdict results compiles recompiles max_recompiles dynamic violations warnings",
    ),
    "probe --backend cpu --op sum --dtype float32 --policy default --write-policy p.toml --record r "
    "--timeout 60": (0, "verdict probes"),
    "policy init new.toml": (0, "file"),
    "policy show strict": (0, "rules"),
    "policy show --policy strict": (0, "rules"),
    "policy explain mean --policy strict --dtype float16 --backend cpu": (0, "kind"),
    "policy check fix.toml": (0, "files"),
    "policy diff strict relaxed --fail-on-loosening": (1, "loosens changes"),
}


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: " ".join(line.split()[:2]))
def test_commands(cli, tmp_path, monkeypatch, line):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    np.save("x.npy", models.ramp(4, 8).numpy())
    run, (status, keys) = cli(*shlex.split(line)), COMMANDS[line]
    assert (run.status, run.json["schema"]) == (status, 1), run.out + run.err
    assert {"kind", "versions", "seed", *keys.split()} <= run.json.keys()
    assert all(set(RESULT.split()) <= row.keys() for row in run.json.get("results", ()))


def test_pytest_options(pytester):
    shutil.copytree(STORED, pytester.path, dirs_exist_ok=True)
    pytester.makepyfile(
        """
        import models
        import pytest

        @pytest.mark.numerics_accept("It is only an example.")
        @pytest.mark.numerics_case("norm/sound", "float16", op="norm")
        def test_sound(check_numerics, numerics_backend):
            model, args, kwargs = models.sound()
            options = {"dtype": "float16", "policy": "default", "per_op": True}
            result = check_numerics(model=model, args=args, kwargs=kwargs, **options)
            assert result.backend == numerics_backend

        @pytest.mark.numerics_accept("It is only an example.")
        @pytest.mark.numerics_known_failure("It overflows.", backend="cpu", dtype="float16", stage="compare")
        def test_overflow(check_numerics):
            check_numerics(*models.overflowing(), dtype="float16")
        """
    )
    flags = "backends=cpu policy=default json=r.json html=r.html record=r cache=c known-failures=known.toml "
    flags += "diagnose portability sensitivity strict gpu=a100"
    run = pytester.runpytest_subprocess(*(f"--numerics-{flag}" for flag in flags.split()))
    run.assert_outcomes(passed=1, xfailed=1)
    report = json.loads(Path("r.json").read_text())
    assert [row["verdict"] for row in report["results"]] == ["fail", "pass"]
    assert all({"id", "portability", "sensitivity", "accepted"} <= row.keys() for row in report["tests"])
