"""Watching a program run, to record the calls that its outermost modules get."""
