"""Targets, and their capture as flat ATen graphs with source locations."""
