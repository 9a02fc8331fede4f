import ml_dtypes
import numpy as np
import pytest
import torch

from numerics._support.errors import TargetError
from numerics.model.inputs.input_files import with_inputs
from numerics.model.target import Target


def model(x, ids, mask, scale=1.0, bias=None):
    return x


CALL = Target.checked(
    model, (torch.zeros(2), torch.zeros(2).long()), {"mask": torch.ones(2).bool(), "scale": 1.0}
)


@pytest.fixture
def read(tmp_path):
    def save_and_read(target=CALL, **arrays):
        np.savez(tmp_path / "x.npz", **arrays)
        return with_inputs(target, tmp_path / "x.npz").sample

    return save_and_read


@pytest.mark.parametrize("ids", ["uint8", "uint16", "uint32", "uint64", ">i4", "float64"])
def test_inputs_take_the_models_dtypes(read, ids):
    sample = read(x=[0.1, np.inf], ids=np.array([3, 200], ids), mask=[0, 1], scale=2.5, bias=[0.5])
    wanted = (
        torch.tensor([0.1, np.inf]),
        torch.tensor([3, 200]),
        torch.tensor([False, True]),
        torch.tensor([0.5]),
    )
    torch.testing.assert_close(sample.tensors, wanted, rtol=0, atol=0)
    assert sample.kwargs["scale"] == 2.5


def test_bfloat16_as_numpy_saves_it(read):
    assert read(x=np.array([1.5, -3], ml_dtypes.bfloat16)).args[0].tolist() == [1.5, -3]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": [1, 1e300]}, r"value 1e\+300"),
        ({"x": [1j]}, "imaginary"),
        ({"x": [2**24 + 1]}, "value 16777217"),
        ({"ids": [1, 2.5]}, "value 2.5"),
        ({"ids": [np.nan]}, "value nan"),
        ({"ids": np.array([2**64 - 1], "uint64")}, "value 18446744073709551615"),
        ({"mask": [0, 2]}, "value 2"),
        ({"mask": [0, -np.inf]}, "value -inf"),
        ({"arr_0": [1.0], "x": [1.0]}, "both by place and by name"),
        ({"arr_9": [1.0]}, "argument 9"),
    ],
)
def test_what_would_lose_its_meaning_is_refused(read, arrays, words):
    with pytest.raises(TargetError, match=words):
        read(**arrays)


def test_a_numbered_array_goes_to_its_own_place(read):
    assert [each.tolist() for each in read(arr_1=[7, 8]).tensors] == [[0, 0], [7, 8], [True, True]]
    assert read(arr_2=[0, 0]).kwargs["mask"].tolist() == [False, False]
    assert read(arr_4=[4.0]).kwargs["bias"].tolist() == [4]


def test_tensors_inside_an_argument(read, tmp_path):
    target = Target.checked(lambda pair: pair[0], ([torch.zeros(1), torch.zeros(1)],))
    assert read(target, **{"pair[1]": [5.0]}).args[0][1].tolist() == [5]
    torch.save({"pair": [torch.ones(1).double()] * 2}, tmp_path / "x.PTH")
    torch.testing.assert_close(with_inputs(target, tmp_path / "x.PTH").sample.args, ([torch.ones(1)] * 2,))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_float8_is_read_as_the_format_that_the_model_takes(read, name):
    dtype, values = getattr(torch, name), [[1.5, -0.25], [3, 0]]
    target = Target.checked(lambda x: x.float(), (torch.zeros(2, 2).to(dtype),))
    (x,) = read(target, x=np.array(values, getattr(ml_dtypes, name), order="F")).args
    assert (x.dtype, x.tolist()) == (dtype, values)


def test_float8_for_a_wider_input_needs_a_file_that_names_its_format(read):
    assert read(x=np.array([1.5, -2], ml_dtypes.float8_e5m2)).args[0].tolist() == [1.5, -2]
    with pytest.raises(TargetError, match=r"8-bit format.*Save it as \.safetensors"):
        read(x=np.array([1.5, -2], ml_dtypes.float8_e4m3fn))
