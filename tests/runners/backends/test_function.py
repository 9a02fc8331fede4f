from importlib.metadata import EntryPoint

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
