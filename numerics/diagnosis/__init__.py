"""The op behind an accuracy drop, its cause, and the smallest verified fix."""
