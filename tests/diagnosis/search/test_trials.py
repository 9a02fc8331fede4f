import torch

from numerics import diagnose
from tests.doubles import miscompiling


def test_a_trial_passes_only_what_compare_would():
    """Widening the norm mends the values, but only leaving `neg` to eager keeps the input whole."""

    def model(x):
        return x.neg() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))

    def writing(module, inputs):
        negates = any("neg" in str(node.target) for node in module.graph.nodes)
        return lambda *args: (module(*args), args[0].zero_() if negates else None)[0]

    fix = diagnose(model, torch.randn(4, 64) * 300, backend=writing, dtype="float16").fix
    assert fix.verified
    assert ("aten.neg.default", "eager") in [(each.op, each.action) for each in fix.ops]


def test_a_trial_builds_only_from_the_first_piece_that_it_changes():
    built, wrong = [], miscompiling("aten.tanh", lambda right, x: right * 1.01)

    def backend(module, inputs):
        built.append([node.name for node in module.graph.nodes if node.op == "call_function"])
        return wrong(module, inputs)

    found = diagnose(lambda x: x.sin().tanh().exp().tanh().cos().tanh(), torch.randn(64), backend=backend)
    assert (len(found.fix.ops), found.fix.verified) == (3, True)
    # Once for all the trials, and once for each call that checks the fix.
    assert built.count(["sin"]) == 1 + len(found.fix.after.samples) + len(found.fix.after.made_up)


def test_a_trial_that_cannot_run_blames_nothing_and_shows_no_rule_to_be_needed():
    wrong = miscompiling("aten.tanh", lambda right, x: right * 1.01)

    def needs_the_first_op(module, inputs):
        if not module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            raise RuntimeError("this piece does not compile")
        return wrong(module, inputs)

    found = diagnose(lambda x: x.tanh().exp().cos(), torch.randn(64), backend=needs_the_first_op)
    assert [(culprit.op, culprit.confirmed) for culprit in found.culprits] == [("aten.tanh.default", True)]
    assert (found.fix.verified, found.fix.minimal) == (True, False)
