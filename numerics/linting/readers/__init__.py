"""One file for each format that becomes a `Graph`."""
