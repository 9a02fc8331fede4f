"""Finding from outside, with crafted inputs, how a backend accumulates."""
