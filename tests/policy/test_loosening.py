"""Where `diff` finds no loosening from A to B, nothing fails under A and passes under B."""

import itertools
import random

import torch

from numerics import lint, load_policy
from numerics.comparison.check import check
from numerics.comparison.reference import Reference
from numerics.comparison.request import Request
from numerics.model.target import Target
from numerics.policy.diff import diff
from tests.doubles import miscompiling
from tests.policy.test_diff import rule

TABLES = [
    "[conformance]\nfactor = 2\n",
    "[conformance]\nfactor = 400\n",
    "[gate.half]\nrelative_l2 = 0.5\ncosine = 0.5\n",
    "[lint.severity]\nneedless-f64 = 'off'\n",
]
RULES = [
    rule(op="cos", ulp=0),
    rule(op="cos", ulp=2),
    rule(op="mm", ulp=0),
    rule(op="mm", ulp=2, atol=1e-5),
    rule(op="exp", rtol=1e-3),
    rule(op="exp", output_factor=1),
    rule(op="sum", accumulate="double"),
    rule(op="sum", dtype="half", accumulate="half"),
    rule(op="mm", dtype="float", accumulate="double"),
    rule(op="mm", tf32=True),
    rule(dtype="half", widest="double"),
]


def cut(values, bits):
    return (values.float().view(torch.int32) >> bits << bits).view(torch.float32)


def summed_in_half(_, x, dims):
    return sum(x.unbind(dims[0]))


def faulty_runs():
    pair = torch.randn(2, 24, 24)
    return {
        "truncates": (
            torch.mm,
            pair.bfloat16().unbind(),
            "aten.mm",
            lambda _, x, y: cut(x.float() @ y.float(), 16).bfloat16(),
        ),
        "tf32": (torch.mm, pair.unbind(), "aten.mm", lambda _, x, y: cut(x, 13) @ cut(y, 13)),
        "scaled": (torch.exp, (pair,), "aten.exp", lambda y, *_: y * (1 + 1e-5)),
        "narrow sum": (lambda x: x.sum(1), (torch.rand(8, 600).half(),), "aten.sum", summed_in_half),
    }


GRAPHS = {
    "needless": (lambda x: x.double().sum(1).float(), torch.float32),
    "upcast": (lambda x: x.double().sum(1).half(), torch.float16),
}


def exported(function, dtype):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
    return torch.export.export(module(), (torch.ones(4, 8, dtype=dtype),))


def test_a_change_that_is_no_loosening_lets_no_fault_through(policy_file):
    rng = random.Random(0)
    mixes = [rng.choice(["", *TABLES]) + "".join(rng.sample(RULES, 2)) for _ in range(8)]
    texts = ["", *TABLES, *RULES, *mixes]
    policies = [load_policy(policy_file(text, f"{index}.toml")) for index, text in enumerate(texts)]
    refused = [set() for _ in policies]
    accepted = [set() for _ in policies]
    for name, (model, args, op, change) in faulty_runs().items():
        reference = Reference.open(Target.checked(model, args), Request.of("cpu"))
        for index, policy in enumerate(policies):
            runner = Request.of(miscompiling(op, change), policy=policy).runners[0]
            verdict = check(reference.prepared_for(runner).expectation, runner).result.verdict
            {"fail": refused, "pass": accepted}[verdict][index].add(name)
    for name, graph in GRAPHS.items():
        program = exported(*graph)
        for index, policy in enumerate(policies):
            (refused if lint(program, policy=policy).findings else accepted)[index].add(name)
    assert refused[0] == set().union(*accepted) == {*faulty_runs(), *GRAPHS}
    for first, second in itertools.permutations(range(len(policies)), 2):
        if through := refused[first] & accepted[second]:
            changes = diff(policies[first], policies[second])
            assert any(each.loosens for each in changes), (texts[first], texts[second], through)
