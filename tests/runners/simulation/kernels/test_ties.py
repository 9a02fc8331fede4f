import pytest
import torch

from numerics import simulate


@pytest.mark.parametrize("length", [1, 2, 7, 32, 33, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_whatever_the_order_of_ties_the_values_are_right_and_the_indices_hold_them(length, dtype):
    x = torch.randint(4, (3, length, 2)).to(dtype)

    def picks():
        ends = [x.topk(k, 1, largest) for k in (0, 1, length // 2, length) for largest in (True, False)]
        middles = x.median(1, True), x.kthvalue(1, 1, True), x.mode(1, True)
        return [x.sort(1), x.sort(1, descending=True), *ends], middles

    with simulate("pytorch-cuda") as simulation:
        ranked, middles = picks()
    assert simulation.unmodelled == []
    for values, indices in (*ranked, *middles):
        assert torch.equal(x.gather(1, indices), values)
        assert indices.sort(1).values.diff(dim=1).all()
    for found, expected in zip((*ranked, *middles[:2]), (*picks()[0], *picks()[1][:2]), strict=True):
        assert torch.equal(found.values, expected.values)
    assert torch.equal((x == middles[2].values).sum(1), (x == x.mode(1, True).values).sum(1))


def test_only_a_short_sort_is_unstable():
    with simulate("pytorch-cuda"):
        short, asked = (torch.zeros(32).sort(stable=stable).indices for stable in (False, True))
        long = torch.zeros(33).argsort()
    assert short.tolist() != asked.tolist() == list(range(32))
    assert long.tolist() == list(range(33))


def test_nan_ranks_highest_and_has_no_modelled_mode():
    x = torch.tensor([1, torch.nan, 1, torch.nan, 0])
    with simulate("pytorch-cuda") as simulation:
        assert sorted(x.topk(2).indices.tolist()) == [1, 3]
        x.mode()
    assert simulation.unmodelled == ["aten.mode.default"]
