"""Plain tests that would do something else on a machine with a GPU. test_assess.py runs this file."""

import pytest
import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def convolves_closely():
    x, w = torch.randn(4, 32, 16, 16), torch.randn(32, 32, 3, 3)
    return (F.conv2d(x, w) - F.conv2d(x.double(), w.double())).abs().max() < 1e-3


class Pipeline:
    """Its `to` sets a flag, which says nothing of a tensor's `to`."""

    def to(self, device):
        torch.backends.cuda.matmul.allow_tf32 = True


def moved(x):
    if torch.cuda.is_available():
        x = x.to("cuda")
    return x


def last_of_cumsum(x):
    return x.cumsum(0)[-1, 0].item()


@pytest.fixture
def without_tf32():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.backends.cudnn.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32 = True


def test_flag_in_a_fixture(without_tf32):
    assert convolves_closely()


def test_flag_in_the_test():
    if DEVICE == "cuda":
        torch.backends.cudnn.allow_tf32 = False
    assert convolves_closely()


def test_flag_left_alone():
    assert convolves_closely()


def test_flag_turned_on():
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")
    x = torch.randn(32, 32)
    assert (x @ x - x.double() @ x.double()).abs().max() < 1e-4


def test_flag_out_of_reach():
    if torch.cuda.is_available():
        major, _ = torch.cuda.get_device_capability()
        torch.backends.cudnn.allow_tf32 = major < 8
    assert convolves_closely()


def test_left_on_the_cpu():
    total = torch.ones(4096, 2).half().cumsum(0).to(DEVICE)
    assert total[-1, 0] == 4096


def test_brought_back():
    assert last_of_cumsum(torch.ones(4096, 2, device=DEVICE).half().cpu()) == 4096


def test_made_on_the_device():
    assert last_of_cumsum(torch.ones(4096, 2, device=DEVICE).half()) == 4096


def test_moved_to_the_device():
    assert last_of_cumsum(torch.ones(4096, 2).to(DEVICE).half()) == 4096


def test_follows_another_tensor():
    x = torch.ones(1).to(DEVICE)
    assert last_of_cumsum(torch.ones(4096, 2, device=x.device).half()) == 4096


def test_module_moved():
    layer = torch.nn.Embedding.from_pretrained(torch.ones(4096, 2).half()).to(DEVICE)
    assert last_of_cumsum(layer.weight) == 4096


def test_names_no_device():
    assert last_of_cumsum(torch.ones(4096, 2).half()) == 4096
