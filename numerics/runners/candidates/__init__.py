"""Things that are already built, or that the user's own code builds. One file for each kind."""
