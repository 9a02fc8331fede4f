import torch
from torch import nn

from numerics._support.formats.precision import AS_IS
from numerics.diagnosis.search.plans import rules_for
from numerics.diagnosis.search.shrinking import _drop_heavy_modules
from numerics.model.source import open_source
from numerics.model.target import Target


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(8, 2), nn.Linear(8, 64)
        self.needed = nn.ModuleDict({"first": nn.Linear(8, 8), "second": nn.Linear(8, 32)})

    def forward(self, x):
        return [part(x) for part in (self.small, *self.needed.values(), self.large)]


def test_modules_are_dropped_heaviest_first_and_one_that_is_needed_by_its_parts():
    program, tried = open_source(Target.checked(Parts(), torch.ones(1, 8)), AS_IS, 0).original, []

    def drops(rules):
        tried.append(" ".join(rule.module for rule in rules))
        return "needed.first" not in tried[-1]

    _drop_heavy_modules(list(rules_for(program.ops(), "float32")), program, drops)
    assert tried == ["large", "needed.first needed.second", "needed.second", "needed.first", "small"]
