"""Quantised torch models, seen through the functions that they call."""
