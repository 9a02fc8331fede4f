"""Large models, with the limits lowered until a small one counts as large."""

import pickle

import pytest
import torch
from torch import nn

from numerics import compare
from numerics._support.formats.precision import Precision
from numerics._support.torch_internals.deferred import DeferredCast
from numerics.model.capture import copier
from numerics.model.program.digests import graph_digest, weights_digest
from numerics.model.source import open_source
from numerics.model.target import Target


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Embedding(50, 16), nn.Linear(16, 16)
        self.inner.weight = nn.Parameter(self.inner.weight.detach().t())
        self.unregistered = [self.inner.weight]

    def forward(self, ids):
        return (self.inner(self.table(ids)) @ self.unregistered[0]) @ self.table.weight.T


@pytest.fixture
def as_large(monkeypatch):
    def lower():
        monkeypatch.setattr(copier, "_MANY_BYTES", 0)
        monkeypatch.setattr(copier, "_LARGE_WEIGHT", 100)

    return lower


def narrowed(model, *args):
    return open_source(Target.checked(model, args), Precision("float16"), 0).narrowed


def test_a_deferred_cast_holds_no_memory_and_is_the_same_cast(as_large):
    model, ids = Tied().eval(), torch.randint(50, (2, 5))
    plain = narrowed(model, ids)
    as_large()
    deferred = narrowed(model, ids)
    matrices = [each for each in deferred.weights.tensors() if each.ndim == 2]
    assert {each.source.data_ptr() for each in matrices} == {
        model.table.weight.data_ptr(),
        model.inner.weight.data_ptr(),
    }
    assert weights_digest(deferred) == weights_digest(plain)
    assert torch.equal(deferred.module()(ids)[0], plain.module()(ids)[0])
    sent = pickle.loads(pickle.dumps(matrices[0]))
    assert isinstance(sent, DeferredCast)
    assert torch.equal(sent, matrices[0])


def test_deferring_changes_no_result(as_large, tmp_path):
    model, ids = Tied().eval(), torch.randint(50, (2, 5))
    policy = tmp_path / "keep.toml"
    policy.write_text('schema = 1\n[[rule]]\nrole = "apply"\nmodule = "inner"\ncompute = "float32"\n')

    def figures():
        backends = ["cpu", "sim:pytorch-cuda"]
        found = compare(
            model.bfloat16(), (ids,), dtype="float16", backends=backends, policy=policy, per_op=True
        )
        return [(each.verdict, each.relative_l2, len(each.ops)) for each in found.results]

    plain = figures()
    as_large()
    assert figures() == plain
    assert plain[0][0] == "pass"


def test_a_weight_inside_a_larger_storage_is_shared_and_never_written_to(as_large):
    as_large()
    model, file = nn.Linear(16, 16, bias=False), torch.randn(1000)
    model.weight = nn.Parameter(file[64:320].view(16, 16))
    (weight,) = open_source(
        Target.checked(model, torch.randn(2, 16)), Precision(), 0
    ).original.weights.tensors()
    assert (weight.data_ptr(), weight.untyped_storage().nbytes()) == (model.weight.data_ptr(), 1024)

    def decay(module, args):
        module.weight.mul_(0.5)

    before = file.clone()
    model.register_forward_pre_hook(decay)
    compare(model, (torch.randn(2, 16),))
    assert torch.equal(file, before)


def test_a_model_that_was_made_in_inference_mode_is_shared_too(as_large):
    as_large()
    with torch.inference_mode():
        model = nn.Linear(16, 16, bias=False).eval()
    (weight,) = narrowed(model, torch.randn(2, 16)).weights.tensors()
    assert weight.source.data_ptr() == model.weight.data_ptr()
    assert compare(model, torch.randn(2, 16)).verdict == "pass"


class Counting(Tied):
    """It writes to a buffer, so that its graph is traced a second time."""

    def __init__(self, branches):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.branches = branches

    def forward(self, ids):
        self.calls += 1
        scores = super().forward(ids)
        scores = scores.float() @ self.table.weight.float()
        return scores.neg() if self.branches and ids.sum() < 0 else scores


@pytest.mark.parametrize("kind", ["exported", "traced", "saved"])
def test_each_way_of_capturing_defers_the_same_cast(kind, as_large):
    model, ids = Counting(kind == "traced").eval(), torch.randint(50, (2, 5))
    target = torch.export.export(model, (ids,)) if kind == "saved" else model
    plain = narrowed(target, ids)
    as_large()
    deferred = narrowed(target, ids)
    assert {type(each) for each in deferred.weights.tensors() if each.ndim == 2} == {DeferredCast}
    assert (graph_digest(deferred), weights_digest(deferred)) == (graph_digest(plain), weights_digest(plain))


def test_a_write_that_only_the_cast_model_makes_never_reaches_the_users_weights(as_large):
    class Sly(nn.Linear):
        def forward(self, x):
            if x.sum() < 1e3 and x.dtype == torch.float16:
                self.weight.zero_()
            return super().forward(x)

    as_large()
    model = Sly(16, 16).eval()
    (result,) = compare(model, torch.randn(2, 16), dtype="float16").results
    assert (result.verdict, "writes to a parameter" in result.reason) == ("inconclusive", True)
    assert model.weight.all()
