"""Rewrites of ATen graphs. Each takes an exported program or a graph module, and gives a new one."""

from numerics.passes.accumulation import set_accumulation
from numerics.passes.arange import integer_arange
from numerics.passes.norms import decompose_norms
from numerics.passes.zero_dim import resolve_zero_dim

__all__ = ["decompose_norms", "integer_arange", "resolve_zero_dim", "set_accumulation"]
