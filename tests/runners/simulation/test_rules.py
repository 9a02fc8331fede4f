"""Each shipped `model` rule has an effect, which a call shows."""

from dataclasses import replace

import pytest
import torch

from numerics import load_policy, simulate
from numerics._support.tensors import tensors_in
from tests.runners.simulation import effects

CALLS = {"pytorch-cuda": effects.CUDA, "pytorch-cpu": effects.CPU}
ROUND_ONCE = {
    "pytorch-cuda": """
        matmul lstm convolution pooling embedding-bag upsample upsample-other grid-sample pointwise ctc-loss
        activation-gradients gathered-gradients grid-sample-gradient weight-norm foreach fused-optimisers
        made-of-ops distances
    """,
    "pytorch-cpu": "variance scan batch-norm matmul convolution pooling upsample pointwise",
}
"""These ask for no rounding that would not be there anyway. Without them, the op is not modelled."""
AS_THE_CPU = {"pytorch-cuda": "attention-float32 square-root", "pytorch-cpu": "float-to-int ties"}
"""These may give the CPU's very result. Their effect is on the evidence that a result lists."""


def rules_of(name):
    rules = (rule for rule in load_policy(name).rules if rule.role == "model")
    return {rule.origin.rule.split('"')[1]: rule for rule in rules}


@pytest.fixture
def arrange(torch_flags):
    """Turns on what a rule's conditions ask for, where that is off by default."""
    threads = torch.get_num_threads()

    def turn_on(conditions):
        torch_flags.cuda.matmul.allow_tf32 = "matmul_tf32" in conditions
        torch_flags.cuda.matmul.allow_fp16_accumulation = "half_accumulation" in conditions
        torch.use_deterministic_algorithms("deterministic" in conditions)
        torch.set_num_threads(2 if "multithreaded" in conditions else threads)

    yield turn_on
    turn_on(())


def outcome(policy, rules, call, choices):
    torch.manual_seed(0)
    with simulate(replace(policy, rules=tuple(rules)), choices=choices) as simulation:
        values = [(each.dtype, repr(each.tolist())) for each in tensors_in(call())]
    return values, simulation.unmodelled, {each["rule"] for each in simulation.evidence}


@pytest.mark.parametrize(("name", "label"), [(name, label) for name in CALLS for label in CALLS[name]])
def test_a_rule_has_an_effect(name, label, arrange):
    policy, rule = load_policy(name), rules_of(name)[label]
    call, choices = CALLS[name][label], rule.selectors.get("choice", ())
    arrange(rule.conditions())
    values, unmodelled, used = outcome(policy, policy.rules, call, choices)
    if not rule.settings.get("modelled", True):
        assert unmodelled
        assert outcome(policy, (r for r in policy.rules if r is not rule), call, choices)[1] == []
        return
    assert (unmodelled, str(rule.origin) in used) == ([], True)
    if label in ROUND_ONCE[name].split():
        assert outcome(policy, (r for r in policy.rules if r is not rule), call, choices)[1]
    elif label not in AS_THE_CPU[name].split():
        silent = replace(rule, settings={"evidence": "assumed"})
        assert outcome(policy, (silent if r is rule else r for r in policy.rules), call, choices)[0] != values


@pytest.mark.parametrize("name", CALLS)
def test_every_rule_has_a_call(name):
    assert rules_of(name).keys() == CALLS[name].keys()
