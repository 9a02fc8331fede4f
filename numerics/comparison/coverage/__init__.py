"""Which ops of a model a backend cannot compile, and into how many segments they cut it."""
