"""The backends and lint rules that exist, for those who must know them without importing torch."""
