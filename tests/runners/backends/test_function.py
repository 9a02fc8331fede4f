from importlib.metadata import EntryPoint

import pytest
import torch
from torch import nn

from numerics import compare
from numerics.runners.backends import registry
from tests import doubles
from tests.doubles import named


def test_a_function_gets_the_undecomposed_graph_with_flat_inputs():
    layer = nn.Linear(3, 3)
    model, inputs = (lambda pair, *, b: layer(pair["a"]) + b), ({"a": torch.ones(2, 3)},)
    found = compare(model, inputs, {"b": torch.ones(3)}, backends=named(doubles.checks_contract)).results[0]
    assert (found.verdict, found.reason) == ("pass", None)


def test_entry_points(monkeypatch):
    entries = {
        name: EntryPoint(name, f"tests.doubles:{name}", "numerics.backends") for name in ("honest", "gone")
    }
    monkeypatch.setattr(registry, "_registered", lambda: entries)
    honest, gone = compare(torch.exp, torch.ones(3), backends=["honest", "gone"]).results
    assert (honest.verdict, gone.verdict, gone.stage) == ("pass", "inconclusive", "load")


@pytest.mark.parametrize(
    ("layer", "shape", "op"),
    [
        (nn.Conv2d(2, 3, 3), (2, 2, 5, 7), "conv2d"),
        (nn.GRU(3, 4), (5, 2, 3), "gru"),
        (nn.LSTM(3, 4), (5, 2, 3), "lstm"),
    ],
)
def test_with_gradients_a_function_gets_the_aten_op(layer, shape, op):
    seen = []

    def same(graph, inputs):
        seen.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    (found,) = compare(layer, torch.randn(shape), backends=same, gradients=True).results
    assert (found.verdict, found.reason) == ("pass", None)
    assert any(name.startswith(f"aten.{op}.") for name in seen), seen
