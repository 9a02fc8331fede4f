"""The short cuts for large ops give what the plain ways do."""

import pytest
import torch
import torch.nn.functional as F

import numerics
from numerics.comparison.reference import Reference
from numerics.comparison.request import Request
from numerics.model.program.sample import Sample
from numerics.model.target import Target
from numerics.reference import steady_draws
from numerics.reference.spreads import softmax
from numerics.reference.spreads.spread import WideCall, rms


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_shared_deviations_give_the_same_noise(monkeypatch, backend, dtype):
    def model(x, weight):
        return F.gelu(F.layer_norm(x, [256]) @ weight)

    torch.manual_seed(0)
    target, errors = Target(model, Sample((torch.randn(64, 256), torch.randn(256, 64)))), []
    for large in (1, 1 << 30):
        monkeypatch.setattr(steady_draws, "_LARGE", large)
        request = Request.of("cpu", dtype=dtype)
        expectation = (
            Reference.open(request.made(target), request).prepared(request.policy, backend).expectation
        )
        truth = expectation.truth.outputs["output"].value
        errors.append([draw["output"] - truth for draw in expectation.draws(3)])
    for shared, plain in zip(*errors, strict=True):
        assert not torch.equal(shared, plain)
        assert rms(shared) == pytest.approx(rms(plain), rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "bias"])
def test_attentions_spread_is_the_same_a_few_queries_at_a_time(monkeypatch, dtype, masking):
    torch.manual_seed(0)
    args = tuple(torch.randn(2, 2, 40, 8, dtype=torch.float64) for _ in range(3))
    masks = {"bool": torch.rand(2, 1, 1, 40) > 0.3, "bias": torch.randn(40, 40, dtype=torch.float64)}
    kwargs = {"attn_mask": masks.get(masking), "is_causal": masking == "causal"}
    op = torch.ops.aten.scaled_dot_product_attention.default
    call = WideCall(op, args, kwargs, (op(*args, **kwargs),), dtype)
    (whole,) = softmax.attention(call)
    monkeypatch.setattr(softmax, "_IN_CACHE", 1)
    torch.testing.assert_close(vars(softmax.attention(call)[0]), vars(whole), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("function", [F.gelu, torch.exp, torch.sigmoid, lambda x: x.softmax(1)])
def test_a_large_simulated_op_gives_what_its_parts_do(dtype, function):
    x = (4 * torch.randn(8, 300, 128, generator=torch.Generator().manual_seed(0))).to(dtype).mT
    with numerics.simulate("tensorrt", choices=["float16-softmax"]):
        whole, again, parts = function(x), function(x), torch.cat([function(part) for part in x.split(1)])
    assert torch.equal(whole, parts)
    assert torch.equal(whole, again)
    assert again.stride() == function(x).stride()
