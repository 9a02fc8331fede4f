import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from numerics import compare
from numerics.runners.sessions.picklers import ModelPickler, ProgramPickler


def sent(value, folder, kind=ProgramPickler):
    """The request, and how many files were written for it."""
    pickler = kind(request := io.BytesIO())
    pickler.scratch = str(folder)
    pickler.dump(value)
    return request.getvalue(), len(list(folder.iterdir()))


@pytest.fixture
def scratch(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    return folder


@pytest.fixture
def stored(tmp_path):
    save_file(
        {"first": torch.randn(7), "weight": torch.randn(600, 500)}, path := tmp_path / "a b.safetensors"
    )
    return path, nn.Parameter(load_file(path)["weight"])


@pytest.mark.parametrize("kind", [ProgramPickler, ModelPickler])
def test_a_large_parameter_arrives_whole_through_a_file(kind, scratch):
    weight = nn.Parameter(torch.randn(900, 800).bfloat16().t())
    weight.note = "kept"
    request, files = sent([weight, weight], scratch, kind)
    first, second = pickle.loads(request)
    assert (len(request) < 1000, files, list(scratch.iterdir())) == (True, 1, [])
    assert first is second
    assert (first.stride(), first.requires_grad, first.note) == (weight.stride(), True, "kept")
    assert torch.equal(first, weight)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists what is mapped")
def test_a_mapped_parameter_is_read_from_its_own_file_which_is_never_written_to(stored, scratch):
    path, weight = stored
    before, (request, files) = path.read_bytes(), sent(weight, scratch)
    theirs = pickle.loads(request)
    assert (len(request) < 1000, files, torch.equal(theirs, weight)) == (True, 0, True)
    theirs.data.zero_()
    assert path.read_bytes() == before
    assert weight.any()


@pytest.mark.parametrize(
    "change", [lambda _, weight: weight.data[-1, -1].add_(1), lambda path, _: Path.unlink(path)]
)
def test_a_parameter_that_its_file_does_not_hold_is_sent_as_it_is_now(stored, scratch, change):
    change(*stored)
    assert torch.equal(pickle.loads(sent(stored[1], scratch)[0]), stored[1])


def rescaled(model, args):
    model[0].weight.data.mul_(2)
    model[0].bias.data.mul_(2)
    model[1].weight.data.div_(2)
    return model


def test_a_worker_computes_with_mapped_parameters_and_keeps_its_writes(stored):
    model = nn.Sequential(nn.Linear(500, 600), nn.Linear(600, 500)).eval()
    model[0].weight = stored[1]
    before = stored[0].read_bytes(), [each.clone() for each in model.parameters()]
    assert compare(model, torch.randn(2, 500), build=f"{__file__}:rescaled").verdict == "pass"
    assert stored[0].read_bytes() == before[0]
    assert all(map(torch.equal, model.parameters(), before[1]))
