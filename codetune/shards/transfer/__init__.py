"""`codetune copy`."""
