import operator
import random

import pytest
import torch
from torch.export import Dim

from numerics.linting.passes.nodes import aten
from numerics.linting.passes.zero_dim import resolve_zero_dim
from tests.linting.passes.programs import Of, exported, nodes, reloaded, size


def chain(rng, depth):
    """A random function of a tensor that gives a 0-D integer tensor."""
    number = rng.choice([-7, -3, -2, -1, 1, 2, 5])
    if depth == 0:
        return rng.choice([size, size, lambda x: torch.tensor(number), lambda x: torch.full((), x.shape[0])])
    first, second = chain(rng, depth - 1), chain(rng, rng.randrange(depth))
    op = rng.choice([operator.add, operator.sub, operator.mul])
    return rng.choice(
        [
            lambda x: op(first(x), second(x)),
            lambda x: op(number, first(x)),
            lambda x: op(first(x), x.shape[0]),
            lambda x: first(x) // number,
            lambda x: first(x) // (second(x) * 2 + 1),
            lambda x: torch.div(first(x), -3, rounding_mode="floor"),
            lambda x: torch.sub(first(x), second(x), alpha=number),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_chains_resolve_to_the_same_ints_at_every_size(seed):
    rng = random.Random(seed)
    chains = [chain(rng, rng.randint(1, 3)) for _ in range(5)]

    def function(x):
        return [x + (each(x) - size(x)).item() for each in chains]

    before = exported(function, torch.zeros(4), dynamic=True)
    after = resolve_zero_dim(before.run_decompositions() if seed == 0 else before)
    assert nodes(before, "item")
    assert [
        node for name in ("item", "_local_scalar_dense", "scalar_tensor") for node in nodes(after, name)
    ] == []
    module = reloaded(after).module()
    for length in (2, 3, 7, 30):
        torch.testing.assert_close(module(torch.zeros(length)), function(torch.zeros(length)), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_resolved_size_reaches_later_shapes(dynamic):
    def function(x):
        count = (size(x) * 2).item()
        half = (torch.tensor(x.shape)[0] // 2).item()
        return x.reshape(count, 3).softmax(1), torch.arange(count), x[:half], count

    after = reloaded(resolve_zero_dim(exported(function, torch.randn(4, 6), dynamic)))
    assert not nodes(after, "item")
    x = torch.randn(9 if dynamic else 4, 6)
    torch.testing.assert_close(after.run_decompositions().module()(x), function(x))


def test_a_chain_of_constants_leaves_nothing_behind():
    before = exported(lambda x: x.reshape(int(torch.tensor(-7) // 2 * -1), -1), torch.ones(8))
    after = reloaded(resolve_zero_dim(before))
    assert [node.target for node in after.graph.nodes if node.op == "call_function"] == [aten.reshape.default]
    assert after.module()(torch.ones(8)).shape == (4, 2)


def written(x):
    count = size(x)
    count.view(1).add_(2)
    return count * 2


OTHER_CHAINS = {
    "data": lambda x: x.long().sum() * 2,
    "remainder": lambda x: (size(x) % 3) * 2,
    "trunc": lambda x: torch.div(size(x) - 9, 2, rounding_mode="trunc"),
    "float": lambda x: (size(x) * 1.5).long(),
    "wraps": lambda x: size(x).to(torch.uint8) * 100,
    "bool": lambda x: (size(x) > 2) + size(x),
    "written": written,
}


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_chains_are_untouched(dynamic):
    model = Of(
        lambda x: [x * each(x).item() for each in (*OTHER_CHAINS.values(), lambda x: model.count * size(x))]
    )
    before = torch.export.export(
        model, (torch.ones(4),), dynamic_shapes=({0: Dim.DYNAMIC},) if dynamic else None
    )
    assert len(nodes(before, "item")) == len(OTHER_CHAINS) + 1
    assert resolve_zero_dim(before).graph_module.code == before.graph_module.code
