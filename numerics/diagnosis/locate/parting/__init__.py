"""Where two implementations of one function part, found by matching their values in float64."""
