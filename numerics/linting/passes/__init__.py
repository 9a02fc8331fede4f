"""Rewrites of ATen graphs. Each takes an exported program or a graph module, and gives a new one."""
