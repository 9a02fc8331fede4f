"""The user's model: its programs, how they are captured, its inputs, and the casts of a fix."""
