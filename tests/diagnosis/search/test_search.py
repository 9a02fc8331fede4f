import itertools
import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from examples.models import RMSNorm
from numerics import NumericsError, diagnose
from numerics.diagnosis.search import limits
from tests.doubles import EXAMPLES


def test_the_same_seed_gives_the_same_diagnosis(cli):
    def once():
        text = json.dumps(cli("diagnose", f"{EXAMPLES}:outlier", "--dtype", "float16", "--seed", 5).json)
        return json.loads(text, object_hook=lambda table: {k: v for k, v in table.items() if k != "seconds"})

    first = once()
    assert first["culprits"]
    assert once() == first


class Stack(nn.Module):
    """Six like blocks. The norms of the `loud` ones overflow float16."""

    def __init__(self, loud):
        super().__init__()
        self.gains, self.norms = [400 if at in loud else 1 for at in range(6)], nn.ModuleList()
        self.norms.extend(RMSNorm(16) for _ in self.gains)

    def forward(self, x):
        for gain, norm in zip(self.gains, self.norms, strict=True):
            x = norm(x * gain) + x.flip(-1) / 2
        return x


def test_the_clock_does_not_bound_the_search_unless_it_is_asked_to(monkeypatch):
    model, x, hours = Stack([1, 4]).eval(), torch.randn(4, 16), itertools.count(0, 3600)
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: next(hours)))
    unbounded, timed = (diagnose(model, x, dtype="float16", search_time=each) for each in (None, 60))
    assert [each.confirmed for each in unbounded.culprits] == [True, True]
    assert (unbounded.fix.minimal, timed.fix.minimal, timed.fix.verified) == (True, False, True)


def test_with_no_trials_there_is_a_fix_and_no_claim():
    found = diagnose(Stack([1, 4]).eval(), torch.randn(4, 16), dtype="float16", trials=0)
    assert (found.fix.verified, found.fix.minimal) == (True, False)
    assert [each.confirmed for each in found.culprits] == [False, False]
    with pytest.raises(NumericsError, match="whole number"):
        diagnose(torch.exp, torch.ones(1), trials=-1)


@pytest.mark.parametrize(("loud", "kept"), [([2], [2]), ([1, 3, 4], range(6))])
def test_a_structure_is_kept_whole_once_its_fault_is_widespread(loud, kept):
    found = diagnose(Stack(loud).eval(), torch.randn(4, 16), dtype="float16")
    assert {each.module for each in found.culprits} == {f"norms.{at}" for at in loud}
    squares = [each.module for each in found.fix.ops if "pow" in each.op]
    assert squares == [f"norms.{at}" for at in kept]
    assert found.fix.policy.count('op = "aten.pow"') == 1
