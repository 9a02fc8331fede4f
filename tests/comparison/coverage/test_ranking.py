import pytest
import torch
from torch import nn
from torch.nn import functional as F

from numerics import NumericsError
from numerics.comparison.coverage.ranking import run_coverage
from numerics.comparison.request import Request
from numerics.model.program.nodes import op_of
from numerics.model.target import Target
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.base import Backend, Compiled
from tests.doubles import EXAMPLES, ROOT, require

STAGES = f"{ROOT}/examples/gaps.py:stages"


@torch.library.custom_op("coverage_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@pytest.fixture(autouse=True)
def _no_gpu_unless_marked(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def coverage(model, *args, backend="torch-tensorrt", **options):
    return run_coverage(Target.checked(model, args), Request.of(backend, **options), "case")


def refusing(test):
    """A backend that raises on a graph with a node for which `test` holds."""

    def backend(module, inputs):
        if any(test(node) for node in module.graph.nodes if node.op == "call_function"):
            raise NotImplementedError("not supported")
        return module

    return backend


@pytest.mark.parametrize("backend", ["tensorrt", "torch-tensorrt"])
def test_the_command_estimates_with_no_gpu(cli, backend):
    run = cli("coverage", STAGES, "--backend", backend)
    assert (run.status, run.json["kind"], run.json["basis"]) == (0, "coverage", "estimated")
    assert run.json["unsupported"] == {
        "aten.cummax.default": 3,
        "aten.exp2.default": 1,
        "aten.lgamma.default": 1,
    }
    assert run.json["segments"] == 5
    assert "an estimate for Torch-TensorRT 2.13.0" in run.out
    assert ("ONNX" in run.out) == (backend == "tensorrt")
    first = run.json["ranking"][0]
    assert (first["segments_removed"], first["modules"]) == (3, {"0": 1, "1": 1, "2": 1})
    assert first["sources"][0]["file"].endswith("gaps.py")
    assert [gap["segments_left"] for gap in run.json["ranking"]] == [2, 2, 1]


def test_the_ranking_is_by_segments_and_not_by_count():
    def model(x):
        side_by_side = sum(torch.lgamma(x + shift) for shift in range(4))
        return twice(twice(side_by_side).sin()).cos()

    found = coverage(model, torch.rand(4))
    assert found.segments == 4
    assert [(gap.op, gap.count, gap.segments_removed) for gap in found.ranking] == [
        ("coverage_tests.twice.default", 2, 2),
        ("aten.lgamma.default", 4, 1),
    ]


def test_decomposed_folded_and_dead_ops_are_not_unsupported():
    weight = torch.rand(4)
    found = coverage(
        lambda x: (x.erfinv(), x.var(0) * weight.lgamma() + torch.ones_like(x).exp2())[1], weight + 1
    )
    assert (found.unsupported, found.segments) == ({}, 1)
    assert "aten.var.dim" in found.lowered


def test_an_op_is_named_as_lowered_and_as_written():
    (gap,) = coverage(lambda x: x.sin().double(), torch.rand(4)).ranking
    assert (gap.op, gap.sources[0].written_as) == ("aten._to_copy.default", "aten.to.dtype")


def test_it_says_what_a_decomposition_would_remove():
    model = nn.Sequential(nn.Linear(4, 4), nn.GroupNorm(2, 4), nn.SiLU(), nn.LayerNorm(4), nn.Linear(4, 4))
    backend = refusing(lambda node: "_norm" in op_of(node) or "lgamma" in op_of(node))
    found = coverage(lambda x: model(x).lgamma().sin(), torch.randn(3, 4), backend=backend)
    parts = {gap.op: gap.decomposition for gap in found.ranking}
    assert "aten.var_mean.correction" in parts["aten.group_norm.default"]
    assert "aten.var_mean.correction" in parts["aten.layer_norm.default"]
    assert parts["aten.lgamma.default"] is None
    assert (found.segments, found.segments_after_decomposing) == (4, 2)


def test_the_estimate_finds_decompositions_too():
    def model(x):
        return torch.native_group_norm(x.sin(), None, None, 2, 4, 3, 2, 1e-5)

    (gap,) = coverage(model, torch.randn(2, 4, 3)).ranking
    assert "mean and variance" in gap.reason
    assert "aten.var_mean.correction" in gap.decomposition


def test_trials_tell_one_call_of_an_op_from_another():
    backend = refusing(lambda node: "pool" in op_of(node) and node.args[1] == [3])
    found = coverage(
        lambda x: [F.avg_pool1d(x, size) for size in (2, 3, 3)], torch.rand(2, 9), backend=backend
    )
    assert found.unsupported == {"aten.avg_pool1d.default": 2}


def test_an_op_is_not_blamed_for_the_name_of_its_input():
    def backend(module, inputs):
        if any("lgamma" in str(node.target) for node in module.graph.nodes):
            raise NotImplementedError("not supported")
        return module

    found = coverage(lambda x: x.sin().lgamma().cos(), torch.rand(3), backend=backend)
    assert (found.unsupported, found.segments) == ({"aten.lgamma.default": 1}, 2)


def test_trials_keep_constant_arguments_constant():
    def refused(node):
        is_open = "index_select" in op_of(node) and node.args[2].op == "placeholder"
        return is_open or "lgamma" in op_of(node)

    found = coverage(
        lambda x: x.index_select(0, torch.arange(2)).lgamma(), torch.rand(3), backend=refusing(refused)
    )
    assert found.unsupported == {"aten.lgamma.default": 1}


def test_trials_find_an_op_that_fails_only_in_context():
    backend = refusing(lambda node: "cos" in op_of(node) and "sin" in op_of(node.args[0]))
    found = coverage(lambda x: x.cos().sin().exp().sin().cos().tanh(), torch.rand(3), backend=backend)
    assert (found.unsupported, found.segments) == ({"aten.cos.default": 1}, 2)


class Missing(Backend):
    name = "missing"

    def unavailable(self):
        return "it is not installed"


class Broken(Backend):
    name, facts = "broken", Facts(isolated=False)

    def compile(self, job):
        return Compiled(lambda *inputs: 1 / 0)


@pytest.mark.parametrize(
    ("backend", "words"), [(Missing(), "not installed"), (Broken(), "does not even compile an addition")]
)
def test_a_missing_or_broken_backend_gives_no_figures(backend, words):
    found = coverage(torch.exp, torch.ones(2), backend=backend)
    assert (found.verdict, found.segments, found.unsupported) == ("inconclusive", None, None)
    assert words in found.reason


def test_bad_input(cli):
    assert "no op coverage" in cli("coverage", STAGES, "-b", "sim:tensorrt").err
    assert cli("coverage", STAGES, "-b", "cpu", "-b", "mlir").status == 2
    with pytest.raises(NumericsError, match="raised in eager"):
        coverage(nn.Linear(3, 3), torch.ones(4))
    assert coverage(lambda x: x + 1 if x.sum() > 0 else x, torch.ones(2)).verdict == "inconclusive"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mlir"])
def test_real_backends(backend):
    require(backend)
    found = coverage(lambda x: x.sin().cummax(0).values.cos(), torch.rand(4), backend=backend)
    assert (found.basis, found.unsupported, found.segments) == ("measured", {"aten.cummax.default": 1}, 2)
    assert "cummax" in found.ranking[0].reason


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "torch-tensorrt"])
def test_tensorrt_itself_answers_on_a_gpu(backend):
    require(backend)
    found = coverage(lambda x: x.sin().cummax(0).values.cos(), torch.rand(4), backend=backend)
    assert (found.basis, found.unsupported, found.segments) == ("measured", {"aten.cummax.default": 1}, 2)


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        ("max_segments = 2", "pass"),
        ("max_segments = 1", "fail"),
        ("forbid_fallback = false", "pass"),
        ("forbid_fallback = true", "fail"),
        ('forbid_fallback = ["aten.cummax"]', "pass"),
        ('forbid_fallback = ["aten.lgamma"]', "fail"),
    ],
)
def test_a_policy_caps_it(policy_file, table, verdict):
    backend, policy = refusing(lambda node: "lgamma" in op_of(node)), policy_file(f"[coverage]\n{table}\n")
    found = coverage(lambda x: x.exp().lgamma().sin(), torch.rand(2), backend=backend, policy=policy)
    assert found.verdict == verdict
    assert all("policy.toml:3" in each for each in found.violations)


def test_caps_set_the_exit_status(cli, policy_file):
    policy = policy_file("[coverage]\nmax_segments = 1\nforbid_fallback = true\n")
    assert cli("coverage", f"{EXAMPLES}:large_mean", "-b", "tensorrt", "--policy", policy).status == 0
    run = cli("coverage", STAGES, "-b", "torch-tensorrt", "--policy", policy)
    assert (run.status, len(run.json["violations"])) == (1, 4)
    assert run.json["violations"][0] in run.out


def test_compiling_nothing_does_not_meet_a_cap(policy_file):
    found = coverage(torch.lgamma, torch.rand(2), policy=policy_file("[coverage]\nmax_segments = 1\n"))
    assert (found.segments, found.verdict) == (0, "fail")


def test_a_policys_eager_ops_cut_the_graph_where_they_stand(policy_file):
    policy = policy_file('[[rule]]\nrole = "apply"\nop = "aten.cos"\neager = true\n')
    found = coverage(lambda x: (x.sin(), x.cos(), x.exp()), torch.rand(2), policy=policy)
    assert (found.unsupported, found.segments) == ({"aten.cos.default": 1}, 2)
    assert found.ranking[0].segments_removed == 1


def test_samples_of_several_sizes_show_an_op_that_is_refused_with_open_sizes():
    def model(x):
        return x.relu().cumsum(0).reshape(x.shape[0] * 2, 2).tanh()

    def is_open_sum(node):
        return "cumsum" in op_of(node) and isinstance(node.meta["val"].shape[0], torch.SymInt)

    x, backend = torch.ones(3, 4), refusing(is_open_sum)
    assert coverage(model, x, backend=backend).unsupported == {}
    found = coverage(model, x, backend=backend, samples=[(x,), (torch.ones(5, 4),)])
    assert (found.unsupported, found.segments) == ({"aten.cumsum.default": 1}, 2)
