"""Many ops in a row. Rounding errors cancel along a chain, and those of truncation add up."""

from torch import Tensor

from .cases import HALVES, Case, Check, call, each_case
from .inputs import normal, uniform

STEPS = 96


def _summed(x: Tensor, terms: Tensor) -> Tensor:
    for term in terms.unbind():
        x = x + term
    return x


def _scaled(x: Tensor, factors: Tensor) -> Tensor:
    for factor in factors.unbind():
        x = x * factor
    return x


def _mixed(x: Tensor, weights: Tensor) -> Tensor:
    for weight in weights.unbind():
        x = x @ weight
    return x


CASES = [
    call("add/chain", _summed, uniform(67, low=4, high=8), uniform(STEPS, 67), dtypes=HALVES),
    call("mul/chain", _scaled, normal(67), uniform(STEPS, 67, low=0.85, high=1.16), dtypes=HALVES),
    call("matmul/chain", _mixed, uniform(16, 8), uniform(STEPS // 4, 8, 8, high=0.25), dtypes=HALVES),
]


@each_case(CASES)
def test_chain(check_numerics: Check, case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
