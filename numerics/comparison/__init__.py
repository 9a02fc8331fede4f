"""Measure, then judge."""
