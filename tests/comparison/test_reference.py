import torch

from tests.comparison.models import result


def test_a_graph_that_is_not_the_models_is_inconclusive():
    found = result(lambda x: x * (2 if torch.compiler.is_exporting() else 3), torch.ones(3))
    assert (found.verdict, found.stage) == ("inconclusive", "capture")
