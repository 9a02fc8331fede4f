import zipfile

import pytest
import torch

from numerics.comparison.shapes.variants import combinations, load_variants
from numerics.policy.catalog.backends import BUILT_IN
from numerics.runners.backends import registry
from numerics.runners.backends.function import Imported
from numerics.runners.backends.registry import find_backend
from tests import doubles
from tests.comparison.shapes.commands import Stored
from tests.doubles import ROOT, in_this_process, named, require

MODELS = ROOT / "tests" / "comparison" / "shapes" / "models.py"
HONEST = named(doubles.honest)
KEYS = {"case", "backend", "dtype", "ran_dtype", "verdict", "stage", "basis", "cosine", "relative_l2"}


@pytest.fixture
def shapes(cli, monkeypatch):
    """Our own backends run in this process, unless a test says otherwise."""
    in_this_process(monkeypatch, Imported)

    def run(factory, backend, vary, *more):
        backend = backend.replace("own:", f"{MODELS}:")
        return cli("shapes", f"{MODELS}:{factory}", "-b", backend, "--vary", vary, *more)

    return run


def column(run, key):
    return [result[key] for result in run.json["results"]]


def test_each_new_shape_compiles_and_a_repeated_one_does_not(shapes):
    run = shapes("linear", HONEST, "n=1,3,1")
    assert (run.status, run.json["kind"], run.json["recompiles"]) == (0, "shapes", 1)
    assert column(run, "compiled") == [True, True, False]
    assert column(run, "shapes") == [[[1, 8]], [[3, 8]], [[1, 8]]]
    assert column(run, "case")[1] == f"{MODELS}:linear[n=3]"
    for result in run.json["results"]:
        assert set(result) >= KEYS
        assert result["seconds"]["first_call"] > 0 < result["seconds"]["steady"]
    assert "recompiles: 1" in run.out


def test_repeated_options_give_every_combination(shapes):
    run = shapes("image", "cpu", "height=3,4", "--vary", "width=5,6", "--dtype", "bf16")
    assert column(run, "shapes") == [[[1, 1, height, width]] for height in (3, 4) for width in (5, 6)]
    assert (run.status, run.json["compiles"], set(column(run, "dtype"))) == (0, 0, {"bfloat16"})


def test_values_are_literals_or_words():
    assert combinations([" size = (1, 2), (3, 4)"]) == [{"size": (1, 2)}, {"size": (3, 4)}]
    assert [each["k"] for each in combinations(["k=08, 1.5,wide,True"])] == [8, 1.5, "wide", True]


def test_one_set_of_weights_serves_every_shape():
    small, large = load_variants(f"{MODELS}:linear", [{"n": 1}, {"n": 5}], 0)
    assert torch.equal(small.target.model[0].weight, large.target.model[0].weight)
    small, large = load_variants(f"{MODELS}:closure", [{"n": 2}, {"n": 5}], 0)
    assert torch.equal(small.target.model(torch.ones(2, 8)), large.target.model(torch.ones(5, 8))[:2])


@pytest.mark.parametrize("more", [(), ("--dynamic",)])
def test_a_kernel_that_is_wrong_at_one_shape_fails_there(shapes, more):
    run = shapes("linear", "own:wrong_above_two", "n=1,2,3", *more)
    assert (run.status, column(run, "verdict")) == (1, ["pass", "pass", "fail"])
    assert run.json["recompiles"] == (0 if more else 2)


@pytest.mark.parametrize(("cap", "more", "status"), [(1, (), 1), (2, (), 0), (0, ("--dynamic",), 0)])
def test_a_policy_caps_the_recompiles(shapes, policy_file, cap, more, status):
    run = shapes(
        "linear", HONEST, "n=1,2,3", "--policy", policy_file(f"[shapes]\nmax_recompiles = {cap}"), *more
    )
    assert (run.status, set(column(run, "verdict"))) == (status, {"pass"})
    assert ("policy.toml:3 [shapes] allows 1" in run.out) == bool(status), run.out


@pytest.mark.parametrize("backend", ["own:needs_symbols", "dynamo:eager"])
def test_dynamic_compiles_once_even_for_size_one(shapes, backend):
    run = shapes("sized", backend, "n=1,4,2", "--dynamic", "--dtype", "float16")
    assert (run.status, column(run, "compiled"), run.json["recompiles"]) == (0, [True, False, False], 0)


def test_a_backend_that_recompiles_in_secret_is_counted(shapes):
    assert shapes("linear", "own:recompiling", "n=2,3,4", "--dynamic").json["recompiles"] == 2
    # One compile for the largest shape, and another as soon as the first shape runs.
    run = shapes("linear", "own:recompiling_warm", "n=2,4", "--dynamic")
    assert (run.json["compiles"], column(run, "compiled")) == (2, [True, False])


@pytest.mark.parametrize(
    ("factory", "vary", "compiled"),
    [
        ("branching", "n=1,2,3,4", [True, False, True, False]),
        ("closure", "n=2,3", [True, True]),
        ("scaled", "factor=2,3,2", [True, True, False]),
    ],
)
def test_a_model_with_several_graphs_is_no_false_alarm(shapes, factory, vary, compiled):
    run = shapes(factory, HONEST, vary, "--dynamic")
    assert (run.status, column(run, "compiled")) == (0, compiled)
    assert "does not hold for" in run.json["warnings"][0]


def test_a_shape_that_does_not_run_leaves_the_others_their_verdicts(shapes, monkeypatch):
    run = shapes("linear", "own:baked", "n=1,3", "--dynamic")
    assert (run.status, column(run, "verdict")) == (3, ["inconclusive", "pass"])
    in_this_process(monkeypatch, Imported, isolated=True)
    run = shapes("linear", "own:dies_at_two", "n=1,2,3", "--dynamic")
    assert (run.status, column(run, "verdict")) == (3, ["pass", "inconclusive", "inconclusive"])
    assert column(run, "reason")[2].startswith("after an earlier shape, the process died of SIGABRT")


@pytest.mark.parametrize(("action", "compiles"), [('compute = "float32"', 1), ("eager = true", 2)])
def test_apply_rules_hold_at_every_shape(shapes, policy_file, action, compiles):
    policy = policy_file(f'[[rule]]\nrole = "apply"\nop = "tanh"\n{action}')
    run = shapes("linear", HONEST, "n=2,3", "--dynamic", "--dtype", "float16", "--policy", policy)
    assert (run.status, run.json["compiles"]) == (0, compiles)
    assert all(column(run, "applied"))


@pytest.mark.parametrize(
    ("factory", "vary", "more", "word"),
    [
        ("linear", "n", (), "size=1,2,3"),
        ("linear", "n=", (), "size=1,2,3"),
        ("linear", "n=1,,2", (), "size=1,2,3"),
        ("linear", "widht=1", (), 'Did you mean "width"'),
        ("linear", "width=4,8", (), "other parameters at width=8"),
        ("linear", "n=" + "1," * 40, ("--vary", "seed=" + "1," * 40), "limit is 1,000"),
        ("fussy", "n=2,-1", (), "(n=-1) raised ValueError: negative"),
        ("fussy", "n=2,3", (), "at n=3, the model raised"),
        ("x.pt2", "n=1", (), "has no factory"),
        ("linear", "n=1", ("-b", "inductor"), "one backend"),
        ("linear", "n=1", ("--cache", __file__), "it is a file"),
    ],
)
def test_bad_input(shapes, factory, vary, more, word):
    run = shapes(factory, "cpu", vary, *more)
    assert (run.status, word in run.err) == (2, True), run.err


def test_a_cache_that_a_backend_cannot_use_is_reported(shapes, tmp_path):
    run = shapes("linear", HONEST, "n=1,2", "--cache", tmp_path / "new" / "cache")
    assert (run.json["recompiles"], "--cache did nothing" in run.out) == (1, True)


@pytest.mark.parametrize("backend", ["inductor", "onnxruntime", "openvino", "mlir"])
def test_another_process_loads_the_range_that_a_worker_built(shapes, tmp_path, monkeypatch, backend):
    require(backend)
    command = "linear", backend, "n=1,2,5", "--dynamic", "--cache", tmp_path / "cache"
    first = shapes(*command)
    assert (first.status, column(first, "compiled")) == (0, [True, False, False]), first.out
    in_this_process(monkeypatch, type(find_backend(backend)))
    later = shapes(*command)
    assert (later.status, later.json["compiles"], set(column(later, "cache"))) == (0, 0, {"hit"}), later.out
    assert column(later, "relative_l2") == column(first, "relative_l2")


def test_what_is_loaded_is_checked_like_any_other_run(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(BUILT_IN, "stored", Stored.facts)
    monkeypatch.setattr(registry, "_adapter", lambda facts: Stored)
    command = "shapes", f"{MODELS}:linear", "-b", "stored", "--vary", "n=2", "--cache", tmp_path / "cache"
    assert cli(*command).status == 0
    (entry,) = (tmp_path / "cache").iterdir()
    with zipfile.ZipFile(entry) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(entry, "w") as archive:
        for name, content in (files | {"factor": "1.01"}).items():
            archive.writestr(name, content)
    run = cli(*command)
    assert (run.status, column(run, "cache")) == (1, ["hit"])


def test_the_calls_that_are_timed_are_judged(shapes):
    run = shapes("linear", "own:wrong_when_warm", "n=2")
    assert (run.status, column(run, "verdict")) == (1, ["fail"])
    assert column(run, "reason")[0].startswith("on a later call")
