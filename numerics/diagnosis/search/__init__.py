"""Finding the smallest fix, and verifying it."""
