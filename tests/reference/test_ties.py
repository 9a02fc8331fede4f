import torch

from tests.comparison.models import result
from tests.doubles import answering


def test_ties_may_break_either_way_but_indices_must_be_right():
    def top(x):
        return x.topk(3).indices

    x = torch.tensor([5.0, 5.0, 5.0, 5.0, 1.0])
    for indices, verdict in [
        ([3, 1, 0], "pass"),
        ([0, 0, 1], "fail"),
        ([0, 1, 4], "fail"),
        ([0, 1, 9], "fail"),
    ]:
        backend = answering(torch.tensor(indices))
        assert result(top, x, backends=backend).verdict == verdict
