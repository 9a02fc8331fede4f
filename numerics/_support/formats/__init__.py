"""Number formats, rounding to them, and the ways in which a model's precision is lowered."""
