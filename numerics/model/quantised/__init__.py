"""Quantised models: their ops, what each loses and why, and whether a runtime computes them rightly."""
