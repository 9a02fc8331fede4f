"""Sums, means and variances, from a few elements to millions."""

from collections.abc import Callable, Iterator
from typing import Any

from .cases import DTYPES, Case, Data, each_case

Dims = tuple[int, ...] | None

# The name says what each layout provokes. Values are scaled so that every result fits float16.
LAYOUTS: dict[str, tuple[Callable[[Data], Any], Dims]] = {
    "short-rows": (lambda data: data.normal(7, 13), (1,)),
    "columns": (lambda data: data.normal(1031, 17), (0,)),
    "split-dims": (lambda data: data.normal(5, 6, 7, 9), (0, 2)),
    "strided": (lambda data: data.normal(64, 130).t()[::2], (-1,)),
    "offset-rows": (lambda data: data.normal(16, 512, mean=100, std=2), (-1,)),
    "long-rows": (lambda data: data.uniform(4, 100_003), (1,)),
    "millions": (lambda data: data.uniform(2, 1024, 1024, low=-0.04, high=0.08), None),
}
OPS = ("sum", "mean", "var", "std", "var_mean")


def _reduction(op: str, values: Callable[[Data], Any], dims: Dims, **options: Any) -> Callable[[Data], Any]:
    def build(data: Data) -> Any:
        import torch

        return (lambda x: getattr(torch, op)(x, dim=dims, **options)), (values(data),)

    return build


def _with_nan(data: Data) -> Any:
    values = data.normal(4, 40)
    values[0, 3], values[1, 39] = float("nan"), float("nan")
    return values


def _cases() -> Iterator[Case]:
    for op in OPS:
        for name, (values, dims) in LAYOUTS.items():
            dtypes = DTYPES if name == "millions" else (*DTYPES, "float64")
            yield Case(f"{op}/{name}", _reduction(op, values, dims), dtypes)
        yield Case(f"{op}/keepdim", _reduction(op, lambda data: data.normal(3, 33, 5), (1,), keepdim=True))
        yield Case(f"{op}/nan-rows", _reduction(op, _with_nan, (1,)))
    for op in ("var", "std", "var_mean"):
        for correction in (0, 2):
            rows = _reduction(op, lambda data: data.normal(9, 6), (1,), correction=correction)
            yield Case(f"{op}/correction-{correction}", rows)
    # Adding these one by one in float32 loses a thousandth of the mean.
    for op in ("mean", "var"):
        large = _reduction(op, lambda data: data.uniform(3, 4, 256, 1024, low=100, high=200), None)
        yield Case(f"{op}/large-offset", large)


@each_case(_cases())
def test_reduction(check_numerics: Callable[..., Any], case: Case, dtype: str) -> None:
    check_numerics(*case.sample(dtype), dtype=dtype)
