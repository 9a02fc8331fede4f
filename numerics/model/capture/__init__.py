"""Turning one call of a torch model into a program, and watching what the call does."""
