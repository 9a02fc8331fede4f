"""What a backend is held against: the float64 truth, the baseline and the error bounds."""
