"""Backends compile and run. None of them knows a tolerance."""
