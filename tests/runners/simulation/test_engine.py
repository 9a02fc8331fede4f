import pytest
import torch
import torch.nn.functional as F

from numerics import load_policy, measure, simulate
from tests.doubles import probed


def test_torch_flags_and_the_gpu_are_honoured(torch_flags):
    a = torch.randn(32, 32)

    def error(**options):
        with simulate("pytorch-cuda", **options):
            product = a @ a
        return measure(product, a.double() @ a.double()).relative_l2

    assert error() < 1e-6
    torch.set_float32_matmul_precision("high")
    try:
        assert error() > 1e-4
        assert error(gpu="v100") < 1e-6
    finally:
        torch.set_float32_matmul_precision("highest")


def calls():
    x, w = torch.randn(2, 4, 9, 10), torch.randn(4, 2, 3, 2)
    index = torch.randint(4, (2, 4, 9, 10))
    return {
        "reductions": lambda: (
            x.sum((1, 3)),
            x.mean(),
            x.prod(-1),
            x.norm(3, 2),
            x.logsumexp(1),
            torch.std_mean(x, 2),
        ),
        "scans": lambda: (x.cumsum(1), x.cumsum(-1), x.flatten().cumsum(0), x.cumprod(2)),
        "softmax": lambda: (
            x.softmax(1),
            x.log_softmax(-1),
            F.scaled_dot_product_attention(x, x, x, is_causal=True),
        ),
        "norms": lambda: (F.layer_norm(x, (9, 10)), F.group_norm(x, 2, w[:, 0, 0, 0]), F.instance_norm(x)),
        "products": lambda: (
            x @ x.mT,
            torch.addmm(w[0, 0, 0, 0], x[0, 0], x[1, 1].t(), alpha=2, beta=3),
            x[0, 0] @ x[0, 0, 0],
        ),
        "convolution": lambda: F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), groups=2),
        "transposed": lambda: F.conv_transpose2d(x, w, None, (2, 3), (1, 0), (1, 2), groups=2, dilation=2),
        "pooling": lambda: (F.avg_pool2d(x, 3, 2, 1, True), F.adaptive_avg_pool3d(x, (3, 4, 7))),
        "scatter": lambda: (x.scatter_add(1, index, x), x.index_add(2, index[0, 0, :, 0], x, alpha=2)),
        "in-place": lambda: (x.clone().cumsum_(1).div_(3).exp_(), torch.sum(x, 1, out=torch.empty(0))),
        "strided": lambda: F.group_norm(x.to(memory_format=torch.channels_last), 2),
    }


@pytest.mark.parametrize("order", ["sequential", "pairwise", "blocked", "shuffled"])
@pytest.mark.parametrize("name", calls())
def test_every_order_computes_the_same_function(model_policy, name, order):
    call = calls()[name]
    policy = model_policy(f'accumulate = "float32"\norder = "{order}"\nblock = 4\nvariance = "welford"')
    with simulate(policy) as simulation:
        got = call()
    assert simulation.unmodelled == []
    torch.testing.assert_close(got, call(), rtol=1e-4, atol=1e-4, check_stride=True)


def test_inference_mode_autograd_and_errors():
    x = torch.ones(4096, 2, dtype=torch.half, requires_grad=True)
    with simulate("pytorch-cuda", choices="tf32-small-convolution") as simulation:
        with torch.inference_mode():
            assert x.cumsum(0)[-1, 0] == 2048
            assert F.conv1d(torch.full((1, 2, 1), 1 + 2**-12), torch.ones(1, 2, 1)) == 2
        x.cumsum(0).float().sum().backward()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x @ x
        with pytest.raises(RuntimeError, match="dtype"):
            x.t() @ x.float()
    assert x.grad[0, 0] == 2048
    assert {each["evidence"] for each in simulation.evidence} <= {"source", "assumed"}
    assert x.cumsum(0)[-1, 0] == 4096


def test_function_error_is_bounded_repeatable_and_spares_exact_points():
    x = torch.randn(20_000)
    with simulate("pytorch-cuda"):
        got, again, points = x.exp(), x.flip(0).exp().flip(0), torch.tensor([0.0, 20.0]).tanh()
    assert 1 < measure(got, x.double().exp()).max_ulp <= 2
    assert torch.equal(got, again)
    assert points.tolist() == [0, 1]


def test_atomics_vary_with_the_seed_and_not_in_deterministic_mode():
    index, values = torch.zeros(5000).long(), torch.randn(5000)

    def total(seed):
        with simulate("pytorch-cuda", seed=seed):
            return torch.zeros(1).index_add(0, index, values).item()

    assert total(0) == total(0) != total(1)
    torch.use_deterministic_algorithms(True)
    try:
        assert total(0) == total(1)
    finally:
        torch.use_deterministic_algorithms(False)


def test_out_of_range_casts():
    values = torch.tensor([torch.inf, -torch.inf, torch.nan, 3e9, -1.5])
    with simulate("pytorch-cuda"):
        assert values.int().tolist() == [2**31 - 1, -(2**31), 0, 2**31 - 1, -1]
    with simulate("pytorch-cpu"):
        assert values.int().tolist() == [-(2**31)] * 4 + [-1]


def test_every_shipped_model_rule_names_its_evidence():
    for name in ("pytorch-cpu", "pytorch-cuda", "tensorrt"):
        assert all(rule.settings.get("source") for rule in load_policy(name).rules if rule.role == "model")
    assert all(rule.settings.get("evidence") != "measured" for rule in load_policy("pytorch-cuda").rules)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2", reason="the policy was measured with AVX2"
)
def test_the_cpu_policy_matches_the_real_cpu(cli):
    options = ["--dtype", "float32,float16,bfloat16"]
    real, modelled = (
        probed(cli, backend, *options) | probed(cli, backend, "--op", "index_add,index_put")
        for backend in ("cpu", "sim:pytorch-cpu")
    )
    assert len(real) == 39
    for key, row in real.items():
        assert row["accumulate"] == modelled[key]["accumulate"] != "unknown", key
        if "matmul" not in key[0] and "convolution" not in key[0]:  # Their order is the BLAS's.
            assert row["order"] == modelled[key]["order"], key


def test_saturating_casts_to_small_integers(model_policy):
    with simulate(model_policy('class = "cast"\nfloat_to_int = "saturate"')):
        assert torch.tensor([300.0, -1e20, 5.5]).to(torch.int8).tolist() == [127, -128, 5]


def test_a_truncated_quotient_may_come_from_a_reciprocal(model_policy):
    x = torch.arange(1.0, 200) * 41
    with simulate(model_policy('op = "div"\ndivide = "reciprocal"')):
        found = torch.div(x, 41, rounding_mode="trunc")
    assert torch.equal(found, (x * (1 / 41)).trunc())
    assert not torch.equal(found, x / 41)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_softmax_gradients_are_modelled(function, dtype):
    x, grad = torch.randn(2, 3, 50, 4).to(dtype)

    def gradient(x, grad):
        return torch.autograd.grad(function(x.requires_grad_(), 1), x, grad)[0]

    with simulate("pytorch-cuda") as simulation:
        found = gradient(x.clone(), grad)
    assert simulation.unmodelled == []
    assert measure(found, gradient(x.double(), grad.double())).relative_l2 < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_cross_entropy_and_its_gradient_are_modelled(reduction):
    x, target, weight = torch.randn(300, 5), torch.randint(5, [300]), torch.rand(5)

    def step(x):
        loss = F.cross_entropy(x.requires_grad_(), target, weight.to(x), ignore_index=2, reduction=reduction)
        return loss.detach(), torch.autograd.grad(loss.sum(), x)[0]

    with simulate("pytorch-cuda") as simulation:
        found = step(x.clone())
    assert simulation.unmodelled == []
    assert all(measure(*pair).relative_l2 < 5e-7 for pair in zip(found, step(x.double()), strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "RAdam", "Adamax"])
def test_an_optimiser_over_lists_is_modelled(name, dtype):
    def trained():
        torch.manual_seed(0)
        weights = [torch.randn(shape).to(dtype) for shape in (5, (2, 3))]
        optimiser = getattr(torch.optim, name)(weights, lr=0.1, foreach=True)
        for each in weights:
            each.grad = torch.randn_like(each)
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimiser.step()
        return weights

    with simulate("pytorch-cuda") as simulation:
        found = trained()
    assert simulation.unmodelled == []
    torch.testing.assert_close(found, trained(), rtol=0, atol=4 * torch.finfo(dtype).eps)


def test_the_parts_of_a_list_op_get_the_devices_arithmetic():
    values = [torch.tensor([49.5])]
    with simulate("pytorch-cuda"):
        torch.ops.aten._foreach_div_(values, 50)
    assert values[0].item() == 0.9899999499320984


def test_channels_last_pooling_multiplies_by_a_rounded_reciprocal():
    x = torch.full((1, 2, 14, 14), 2000, dtype=torch.float16)
    with simulate("pytorch-cuda"):
        plain, last = (F.adaptive_avg_pool2d(y, 2) for y in (x, x.to(memory_format=torch.channels_last)))
    assert plain.unique().item() == 2000
    assert last.unique() == (49 * 2000 * torch.tensor(1 / 49).half().float()).half() != 2000
