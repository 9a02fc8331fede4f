"""Decoding with a cache, held step by step against one float64 pass with none."""
