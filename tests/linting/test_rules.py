"""Each rule's hit and near miss, on each reader. One model holds many cases, since exporting is slow."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from torch import nn

from numerics import lint, load_policy
from numerics.linting.destinations import destinations
from numerics.linting.findings import run_rules
from numerics.linting.lowering import _tagged
from numerics.linting.readers.exported import read_program
from numerics.linting.readers.torchscript import read_script
from numerics.linting.registry import all_rules
from numerics.linting.scope import Scope
from numerics.model.program.state import contained
from numerics.policy.catalog.lint_rules import DEFAULT_SEVERITIES
from scripts.list_lint_rules import manual
from tests import faults
from tests.doubles import ROOT, job_of
from tests.linting.cases import PAIRS
from tests.linting.test_quantised import QUANTISED_RULES

# Where a converter folds, rounds or rewrites the case, so that its output is another case.
_FOLDED = {"size", "small weight"}
NOT_APPLICABLE = {
    "exported": set(),
    "traced": {"size"},
    "onnx": {*_FOLDED, "range", "narrowing dtype", "device", "added", "one minus", "positions", "distances"},
    "torch": {*_FOLDED, "distances"},
    "linalg": {*_FOLDED, "choice", "indices", "division", "distances"},
}


class Case(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = copy.deepcopy(function)

    def forward(self, x):
        return self.function(x)


class Cases(nn.Module):
    """Each case has an input of its own, so that no converter merges two."""

    def __init__(self, functions):
        super().__init__()
        for name, function in functions.items():
            self.add_module(name, Case(function))

    def forward(self, *inputs):
        return tuple(case(x) for case, x in zip(self.children(), inputs, strict=True))


def _lowered(reader, job, folder):
    places = []
    job = replace(job, program=_tagged(job.program, places))
    if reader == "onnx":
        pytest.importorskip("onnxscript")
        from numerics.linting.readers.onnx_model import read_onnx
        from numerics.runners.backends.onnx_export import export_onnx

        graph = read_onnx(export_onnx(job, folder))
    else:
        pytest.importorskip("torch_mlir")
        from numerics.linting.readers.mlir_module import read_mlir
        from numerics.runners.backends.mlir_lowering import lower

        module = lower(job, "torch" if reader == "torch" else "linalg-on-tensors")
        (folder / "model.mlir").write_text(module.operation.get_asm(enable_debug_info=True))
        graph = read_mlir(folder / "model.mlir")
    for node in graph.nodes:
        if node.place.file == "<node>":
            node.place = places[node.place.line - 1]
    return graph


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    @functools.cache
    def graph(reader, dtype):
        functions = {
            f"{name} {side}": getattr(pair, side)
            for name, pair in PAIRS.items()
            for side in ("hit", "miss")
            if pair.dtype == dtype and name not in NOT_APPLICABLE[reader]
        }
        model = Cases({name.replace(" ", "_"): function for name, function in functions.items()})
        inputs = tuple(torch.randn(4, 8) for _ in functions)
        with contained(0):
            if reader == "traced":
                cast = getattr(torch, dtype)
                script = torch.jit.trace(copy.deepcopy(model).to(cast), tuple(x.to(cast) for x in inputs))
                script.float().load_state_dict(model.state_dict())
                return read_script(script, inputs, {}, dtype)
            job = job_of(model, *inputs, dtype=dtype)
            if reader == "exported":
                return read_program(job.program, job.example, job_of(model, *inputs).program)
            return _lowered(reader, job, tmp_path_factory.mktemp(reader))

    @functools.cache
    def findings(reader, dtype, backend):
        policy = load_policy("default")
        scope = Scope(graph(reader, dtype), policy, destinations(backend, policy)[0])
        return [each.finding for each in run_rules(scope, "", None)]

    def rules(reader, name, side):
        module, pair = f"{name} {side}".replace(" ", "_"), PAIRS[name]
        everything = findings(reader, pair.dtype, pair.backend)
        return [each.rule for each in everything if (each.module or "").partition(".")[0] == module]

    return rules


@pytest.mark.parametrize(
    ("reader", "name"),
    [(reader, name) for reader, skipped in NOT_APPLICABLE.items() for name in PAIRS if name not in skipped],
)
def test_a_hit_and_a_near_miss(found, reader, name):
    rule, hit, miss = PAIRS[name].rule, found(reader, name, "hit"), found(reader, name, "miss")
    if reader in ("torch", "linalg"):  # Torch-MLIR adds faults of its own.
        hit, miss = ([each for each in rules if each == rule] for rules in (hit, miss))
    assert (hit, miss) == ([rule], [])


def test_every_rule_has_a_case_and_whole_docs():
    rules = all_rules()
    assert {pair.rule for pair in PAIRS.values()} == set(rules) - {"unknown-op", *QUANTISED_RULES}
    assert {name: rule.severity for name, rule in rules.items()} == DEFAULT_SEVERITIES
    for rule in rules.values():
        assert all(part in rule.description for part in ("**Why:**", "**Instead:**", "**Allow it**"))


def test_the_page_of_rules_is_current():
    assert (ROOT / "docs" / "lint-rules.md").read_text() == manual(), "Run scripts/list_lint_rules.py"


@pytest.mark.parametrize(
    ("name", "rule", "severity"),
    [
        ("square_overflow", "square-overflow", "warning"),
        ("buffer_overflow", "constant-overflow", "error"),
        ("mask_finfo_min", "mask-overflow", "error"),
        ("rope_positions", "inexact-positions", "error"),
        ("scatter_accumulation", "narrow-accumulation", "error"),
        ("distance_cancellation", "cancelling-variance", "error"),
        ("int_divide_inexact", "backend-narrowing", "error"),
    ],
)
def test_faults_that_show_in_the_graph(name, rule, severity):
    case = faults.CASES[name]
    (finding,) = lint(*getattr(faults, name)(), dtype=case["dtype"], backend=case["backend"]).findings
    assert (finding.rule, finding.severity) == (rule, severity)
    assert finding.module.partition(".")[0] == case["module"]
    assert finding.file == faults.__file__


@pytest.mark.parametrize(
    ("rule", "hit", "miss"),
    [
        ("unfused-log", lambda x: torch.xlogy(x, x.softmax(-1)), lambda x: torch.xlogy(x.softmax(-1), x)),
        (
            "inexact-positions",
            lambda x: torch.linspace(0, 4095, 4096, dtype=x.dtype),
            lambda x: torch.linspace(0, 4096, 2049, dtype=x.dtype),
        ),
        (
            "inexact-positions",
            lambda x: torch.arange(129, dtype=torch.int8),
            lambda x: torch.arange(128, dtype=torch.int8),
        ),
        (
            "cancelling-variance",
            lambda x: (x * x).mean() - x.mean() ** 2,
            lambda x: (x * x).mean() - x.mean(1) ** 2,
        ),
        (
            "cancelling-variance",
            lambda x: torch.addcmul((x * x).mean(1), x.mean(1), x.mean(1), value=-1),
            lambda x: torch.addcmul((x * x).mean(1), x.mean(1), x.mean(1)),
        ),
    ],
)
def test_other_spellings(rule, hit, miss):
    found = (lint(each, (torch.randn(4, 8).half(),)).findings for each in (hit, miss))
    assert [[finding.rule for finding in each] for each in found] == [[rule], []]
