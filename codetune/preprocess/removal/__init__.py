"""`codetune remove`."""
