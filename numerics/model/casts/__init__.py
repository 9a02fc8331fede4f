"""Putting a policy's `apply` rules into a graph or a live module."""
