"""Activations, with the arguments that change their shape."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from .cases import HALVES, SINGLE, Case, Check, aten, call, each_case, layer, over, single
from .inputs import INF, NAN, channels_last, floats, normal, uniform

ORDINARY = normal(3, 67, std=2)
TAILS = uniform(131, low=-100, high=100)
NONFINITE = floats([NAN, INF, -INF, 0.0, 1.5, -1.5])
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "elu": F.elu,
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "softplus": F.softplus,
    "mish": F.mish,
    "logsigmoid": F.logsigmoid,
}


def _geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


CASES = [
    *(over(f"{name}/ranges", each, ordinary=ORDINARY, tails=TAILS) for name, each in FUNCTIONS.items()),
    *(
        single(f"{name}/nan-inf", FUNCTIONS[name], NONFINITE)
        for name in ("relu", "elu", "leaky_relu", "hardtanh")
    ),
    # The cube in the tanh formula does not fit float16.
    call("gelu-tanh/large", FUNCTIONS["gelu-tanh"], uniform(67, low=-3000, high=3000)),
    # Only here do the two formulas differ by more than a step of 16 bits.
    call("gelu/negative-tail", F.gelu, uniform(131, low=-3.5, high=-2.5), dtypes=HALVES),
    call("gelu/gated", _geglu, normal(2, 9, 32)),
    call("silu/channels-last", F.silu, channels_last(normal(2, 5, 7, 3, std=3))),
    single("elu/alpha", lambda x: F.elu(x, alpha=0.7), ORDINARY),
    single("elu/scales", lambda x: aten.elu(x, 1.3, 1.05, 0.8), ORDINARY),
    single("elu/near-zero", F.elu, uniform(67, low=-1e-4, high=0)),
    single("selu/ordinary", F.selu, ORDINARY),
    single("celu/alpha", lambda x: F.celu(x, alpha=1.5), ORDINARY),
    single("leaky_relu/slope", lambda x: F.leaky_relu(x, 0.2), ORDINARY),
    single("leaky_relu/steep", lambda x: F.leaky_relu(x, 1.5), ORDINARY),
    single("hardtanh/limits", lambda x: F.hardtanh(x, -0.5, 2.25), ORDINARY),
    single("relu6/ordinary", F.relu6, normal(67, std=6)),
    single("softplus/beta", lambda x: F.softplus(x, beta=2.5), ORDINARY),
    single("softplus/threshold", lambda x: F.softplus(x, threshold=3), ORDINARY),
    single("glu/dim", lambda x: F.glu(x, dim=0), normal(6, 10)),
    layer("prelu/per-channel", lambda: nn.PReLU(5), normal(2, 5, 5), dtypes=SINGLE),
]


@each_case(CASES)
def test_activation(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
