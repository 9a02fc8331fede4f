"""The same numbers get the same verdict and the same blame, however they reach us."""

import copy
import itertools
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import numerics
from numerics.comparison.calls import Calls
from numerics.comparison.checker import Checker
from numerics.comparison.request import Request
from numerics.comparison.shapes.sweep import sweep
from numerics.comparison.shapes.variants import Variant
from numerics.model.program.sample import Sample
from numerics.model.target import Target

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, last=lambda y: y):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = nn.Parameter(torch.randn(32, 32, generator=generator) / 6, requires_grad=False)
        self.last = last
        self.eval()

    def forward(self, x):
        return self.last(x @ self.weight), x * x


def negate_last_row(y):
    return torch.cat([y[:-1], -y[-1:]])


def first_only(outputs):
    return outputs[:1]


class FirstOnly(Net):
    def forward(self, x):
        return super().forward(x)[:1]


def stale():
    first = []
    return lambda outputs: (first or first.append(outputs) or first)[0]


@dataclass(frozen=True)
class Situation:
    verdict: str
    blame: str | None = None
    dtypes: tuple = ("float32", "float16", "int8")
    runtime: object = lambda: lambda outputs: outputs
    """Makes what a runtime does to the right outputs."""
    outlier: bool = False


SITUATIONS = {
    "sound": Situation("pass"),
    "overflow": Situation("fail", "precision", ("float16",), outlier=True),
    "overflow beside a wrong kernel": Situation(
        "fail", "runtime", ("float16",), lambda: lambda outputs: [2 * y for y in outputs], outlier=True
    ),
    "one wrong row": Situation(
        "fail", "runtime", runtime=lambda: lambda ys: [negate_last_row(ys[0]), *ys[1:]]
    ),
    "missing output": Situation("inconclusive", runtime=lambda: first_only),
    "stale second call": Situation("fail", "runtime", runtime=stale),
}


def inputs(outlier=False):
    rows = [torch.randn(1024, 32, generator=torch.Generator().manual_seed(seed)) for seed in (1, 2)]
    for x in rows:
        x[3, 5] = 300 if outlier else 1
    return rows


def to_int8(x):
    step = x.abs().max() / 127
    return (x / step).round() * step


def narrowed(model, dtype):
    """The model as a sound runtime computes it."""
    own = copy.deepcopy(model).to(torch.float32 if dtype == "int8" else getattr(torch, dtype))
    if dtype == "int8":
        own.weight.data = to_int8(own.weight)
    return lambda x: own(x.to(own.weight.dtype))


def exported(model, dtype, folder, **options):
    from onnxruntime.quantization import quantize_dynamic

    path, kind = folder / "net.onnx", torch.float16 if dtype == "float16" else torch.float32
    example = (torch.ones(1024, 32, dtype=kind),)
    torch.onnx.export(
        copy.deepcopy(model).to(kind), example, path, dynamo=False, input_names=["x"], **options
    )
    if dtype == "int8":
        quantize_dynamic(path, path, reduce_range=True)
    return str(path)


COPIES = """
import pathlib, shutil, sys
for file in pathlib.Path(sys.argv[1]).glob("*.npz"):
    shutil.copy(file, sys.argv[2])
"""


def options_for(route, runtime, dtype, folder, samples):
    """How to give the situation's numbers to `compare` on one route."""
    sound = narrowed(Net(), dtype)

    def thing(x):
        return tuple(runtime(list(sound(x))))

    def backend(module, _):
        return lambda x: runtime(list(module(x)))

    if route in ("saved", "command"):
        (saved := folder / "saved").mkdir()
        for index, (x,) in enumerate(samples):
            np.savez(saved / f"{index}.npz", **{f"output_{at}": y.numpy() for at, y in enumerate(thing(x))})
        (script := folder / "copies.py").write_text(COPIES)
        command = f"cmd:{sys.executable} -S {script} {saved} {{outputs}}"
        return {"candidate": str(saved) if route == "saved" else command}
    if route == "file" and runtime is first_only:
        return {"candidate": exported(FirstOnly(), dtype, folder, output_names=["output_0"])}
    if route == "file":
        return {"candidate": exported(Net(), dtype, folder), "backends": [backend]}
    ways = {"backend": {"backends": [backend]}, "builder": {"build": lambda model, args: thing}}
    return ways.get(route, {"candidate": thing})


ROUTES = ["backend", "callable", "builder", "file", "saved", "command", "shapes", "fixture"]
TABLE = [
    (route, name, dtype)
    for route, (name, situation) in itertools.product(ROUTES, SITUATIONS.items())
    for dtype in situation.dtypes
    if (route, dtype) != ("backend", "int8")  # No backend is asked to quantise.
    # A backend's outputs have no names, so one with too few has broken its contract, and fails.
    if (route, name) != ("backend", "missing output")
]


@pytest.mark.parametrize(("route", "name", "dtype"), TABLE)
def test_each_situation_has_one_verdict(route, name, dtype, tmp_path, request):
    situation = SITUATIONS[name]
    samples = [(x,) for x in inputs(situation.outlier)]
    options = {"dtype": dtype, **options_for(route, situation.runtime(), dtype, tmp_path, samples)}
    if route == "shapes":
        variants = [Variant({"n": n}, Target(Net(), Sample(args))) for n, args in enumerate(samples)]
        results = sweep(variants, Request.of(None, **options), "net", dynamic=False).results
        result = max(results, key=lambda found: found.severity)
    elif route == "fixture":
        result = on_the_fixture(request, samples, options)
    else:
        (result,) = numerics.compare(Net(), samples[0], samples=samples, **options).results
    assert (result.verdict, result.blame) == (situation.verdict, situation.blame), result.reason


def on_the_fixture(request, samples, options):
    """The result that the fixture reports, which is kept out of this run's own report."""
    from numerics.pytest_plugin import checker

    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checker.transport, "post", lambda *_: None)
        patch.setattr(checker, "row_of", lambda result, notes: found.append(result))
        try:
            checker.CheckNumerics(request.node, "cpu")(Net(), samples[0], samples=samples, **options)
            passed = True
        except AssertionError:
            passed = False
    assert passed == (found[0].verdict == "pass")
    return found[0]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("route", ["cpu", "onnxruntime", "shapes"])
@pytest.mark.parametrize("last", [torch.relu, negate_last_row])
def test_a_wrong_export_is_blamed_on_the_export(route, dtype, last, tmp_path):
    path, (x, _) = exported(Net(last), dtype, tmp_path), inputs()
    if route == "shapes":
        variants = [Variant({"n": 0}, Target(Net(), Sample((x,))))]
        (result,) = sweep(variants, Request.of("cpu", candidate=path), "net", dynamic=False).results
    else:
        (result,) = numerics.compare(Net(), (x,), candidate=path, backends=route).results
    assert (result.verdict, result.blame, result.dtype) == ("fail", "export", dtype), result.reason


def test_shapes_audits_a_quantised_target(cli, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    path = tmp_path / "open.onnx"
    torch.onnx.export(
        Net(), (torch.ones(4, 32),), path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}}
    )
    quantize_dynamic(path, path, reduce_range=True)
    run = cli("shapes", path, "--backend", "cpu", "--vary", "n=8,9")
    assert [(row["verdict"], row["dtype"]) for row in run.json["results"]] == [("pass", "int8")] * 2


@pytest.mark.parametrize("per_op", [True, False])
def test_ops_that_cannot_be_exposed_are_not_passed(per_op, policy_file):
    policy = None if per_op else policy_file('[[rule]]\nop = "aten.softmax"\natol = 0\nrtol = 1e-12')
    model, x = nn.Softmax(-1).eval(), torch.randn(8, 32)
    (result,) = numerics.compare(model, x, candidate=lambda x: model(x), per_op=per_op, policy=policy).results
    assert (result.verdict, [claim.item for claim in result.unchecked]) == ("inconclusive", ["ops"])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))
        self.eval()

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.mark.parametrize("independent", [False, True])
def test_a_checker_stays_open(independent):
    builds = []

    def build(model, args):
        builds.append(model)
        return model

    request, target = Request.of(None, build=build), Target(Counter(), Sample((torch.ones(8),)))
    with request.working(), Checker(request.runners[0], Calls(target, None, request), "net") as checker:
        verdicts = [
            checker.check(Sample((torch.full((8,), n),)), independent).verdict for n in (1.0, 2.0, 3.0)
        ]
    assert verdicts == ["pass"] * 3
    assert (len(builds), float(builds[-1].total[0])) == ((3, 3) if independent else (1, 6))


def test_a_checker_builds_a_graph_once_and_keeps_the_worst():
    builds = []

    def backend(module, _):
        builds.append(module)
        return lambda x: module(x.clamp(max=50))

    request, x = Request.of(backend), inputs()[0]
    with (
        request.working(),
        Checker(request.runners[0], Calls(Target(Net(), Sample((x,))), None, request), "") as checker,
    ):
        verdicts = [checker.check(Sample((x * scale,)), independent=True).verdict for scale in (1, 100, 2)]
        assert (verdicts, checker.outcome().result.verdict) == (["pass", "fail", "pass"], "fail")
    assert len(builds) == 1
