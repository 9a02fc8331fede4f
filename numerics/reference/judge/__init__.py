"""Measuring what a backend gave, and judging it."""
