"""Holding a graph against a policy, without running it."""
