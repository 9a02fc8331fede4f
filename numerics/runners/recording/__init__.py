"""Storing what backends give, and serving it on another machine. `entries` and `reader` need no torch."""
