"""The lint rules that a policy can name, and their severities."""

from numerics._support.errors import NumericsError, unknown

SEVERITIES = ("off", "note", "warning", "error")
"""Mildest first."""


DEFAULT_SEVERITIES = {
    "asymmetric-quantiser": "error",
    "backend-narrowing": "error",
    "cancelling-variance": "error",
    "constant-overflow": "error",
    "constant-underflow": "error",
    "f64-upcast": "error",
    "inexact-positions": "error",
    "integer-kernel": "error",
    "mask-overflow": "error",
    "narrow-accumulation": "error",
    "needless-f64": "error",
    "saturating-product": "warning",
    "square-overflow": "warning",
    "unfused-log": "error",
    "unknown-op": "warning",
    "vanishing-epsilon": "error",
    "zero-dim-arithmetic": "error",
}
"""Each rule in `linting/rules/`, with its severity where no policy sets one."""


def lint_rule_name(spelling: str) -> str:
    name = spelling.strip().lower().replace("_", "-")
    if name not in DEFAULT_SEVERITIES:
        raise NumericsError(unknown("lint rule", spelling, DEFAULT_SEVERITIES))
    return name
