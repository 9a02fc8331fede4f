"""Storing what backends give, for `replay:DIR` to serve on another machine."""
