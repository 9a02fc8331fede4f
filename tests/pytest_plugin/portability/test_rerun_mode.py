import pytest
import torch
from torch._subclasses import FakeTensorMode

from numerics.pytest_plugin.portability.caches import Caches
from numerics.pytest_plugin.portability.rerun_mode import RerunMode
from numerics.pytest_plugin.portability.scenarios import CUDA, ORDERS, SCREEN, STREAMS
from numerics.pytest_plugin.portability.streams import Redrawing, random_ops
from numerics.pytest_plugin.portability.trail import Tracks, Trail
from numerics.pytest_plugin.portability.watch import Differences
from numerics.runners.simulation.device import device_for

SUMS = {
    "sum": lambda x: x.sum(1),
    "matmul": lambda x: x @ x.T,
    "cumsum": lambda x: x.cumsum(1),
    "in place": lambda x: torch.zeros(64, 1).scatter_add_(1, torch.zeros(64, 50).long(), x),
}


@pytest.fixture(scope="module")
def differences():
    return Differences(device_for("pytorch-cuda"))


@pytest.mark.parametrize("name", SUMS)
def test_the_screen_moves_each_sum_as_far_as_any_order_does(name, differences):
    x = torch.randn(64, 50)

    def moved(scenario):
        with RerunMode(scenario, differences.cuda, differences, None):
            there = SUMS[name](x)
        return (there - SUMS[name](x)).abs()

    furthest = torch.maximum(*map(moved, ORDERS[:2]))
    assert furthest.any()
    assert (moved(SCREEN) >= furthest).all()
    assert moved(SCREEN).max() < 1e-4


def test_tracing_leaves_no_trail(differences):
    with Trail(differences, Caches()) as trail:
        with FakeTensorMode():
            torch.ones(8).cumsum(0)
        assert trail.tracks == Tracks()
        torch.ones(8).cumsum(0)[-1].item()
    assert [each.op for each in trail.effects(trail.tracks.read)] == ["aten.cumsum.default"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_holds_none_of_the_simulation(differences):
    layer, x = torch.nn.Conv2d(3, 3, 3, groups=3), torch.randn(1, 3, 8, 8)

    def traced():
        return [node.kind() for node in torch.jit.trace(layer, x, check_trace=False).graph.nodes()]

    plain = traced()
    for mode in (Trail(differences, Caches()), RerunMode(CUDA, differences.cuda, differences, None)):
        with mode:
            assert traced() == plain


@pytest.mark.parametrize(("dtype", "lacking"), [(torch.int64, set()), (torch.float32, {"aten.add_.Tensor"})])
def test_integers_need_no_model_in_any_layout(dtype, lacking, differences):
    x, y = (torch.ones(2, dtype=dtype).to_sparse() for _ in range(2))
    with RerunMode(CUDA, differences.cuda, differences, None) as mode:
        x.add_(y)
    assert mode.lacking == lacking


def test_a_hook_on_the_random_ops_alone_draws_as_the_mode_does(differences):
    def drawn(mode):
        torch.manual_seed(0)
        with mode:
            own = torch.randn(3, generator=torch.Generator().manual_seed(0))
            return own, torch.nn.Linear(3, 3)(torch.dropout(torch.rand(8, 3), 0.5, True))

    mode = RerunMode(STREAMS[0], differences.cuda, differences, None)
    expected, here = drawn(mode), drawn(torch.no_grad())
    hook = Redrawing(mode.draws, STREAMS[0].stream)
    assert all(map(torch.equal, drawn(random_ops().through(hook)), expected))
    assert list(map(torch.equal, here, expected)) == [True, False]
    torch.rand(1)
    assert hook.made == mode.draws
