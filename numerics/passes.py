"""Rewrites of ATen graphs. Each takes an exported program or a graph module, and gives a new one."""

from numerics.linting.passes.accumulation import set_accumulation
from numerics.linting.passes.arange import integer_arange
from numerics.linting.passes.norms import decompose_norms
from numerics.linting.passes.zero_dim import resolve_zero_dim

__all__ = ["decompose_norms", "integer_arange", "resolve_zero_dim", "set_accumulation"]
