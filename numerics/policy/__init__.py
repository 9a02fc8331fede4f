"""Policies: the schema, loading, op classes and look-up. Nothing here imports torch."""
