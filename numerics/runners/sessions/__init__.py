"""Building a program on a backend once, and calling what was built."""
