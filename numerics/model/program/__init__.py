"""A model as a pure ATen graph, its weights, its samples, and the interpreter that runs it."""
