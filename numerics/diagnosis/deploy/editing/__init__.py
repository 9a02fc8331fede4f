"""A fix as a change to the user's own source."""
