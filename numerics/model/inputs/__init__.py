"""Reading a model's inputs from files and functions."""
