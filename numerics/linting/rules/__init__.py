"""One file for each rule. A file here registers itself."""
