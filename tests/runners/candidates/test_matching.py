import pytest

from numerics._support.errors import NumericsError
from numerics.runners.candidates.matching import matched

PAIR = {"output[0]": [2], "output[1]": [2]}


@pytest.mark.parametrize(
    ("ours", "theirs", "wanted"),
    [
        (PAIR, {"output_1": [2], "output_0": [2]}, ["output_0", "output_1"]),
        (PAIR, {"output1": [2], "output2": [2]}, ["output1", "output2"]),
        ({"x": [2], "y": [2]}, {"input1": [2], "input0": [2]}, ["input0", "input1"]),
        (PAIR, {"b": [2], "a": [-1]}, ["b", "a"]),
        ({"output['logits']": [2]}, {"hidden": [2], "logits": [2]}, ["logits"]),
        ({"a.b": [2], "a_b": [2]}, {"a_b": [2], "a.b": [2]}, ["a.b", "a_b"]),
        ({"output": [2]}, {"relu": [8], "linear": [2]}, ["linear"]),
    ],
)
def test_pairs(ours, theirs, wanted):
    assert matched(ours, theirs, "outputs") == dict(zip(ours, wanted, strict=True))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"output": [2]}, {"relu": [2], "linear": [2]}),
        ({"output[0]": [2], "output[1]": [3]}, {"a": [3], "b": [2]}),
        (PAIR, {"y": [2]}),
    ],
)
def test_doubt_is_an_error_that_lists_both_sides(ours, theirs):
    with pytest.raises(NumericsError) as raised:
        matched(ours, theirs, "outputs")
    assert all(name in str(raised.value) for name in (*ours, *theirs))
