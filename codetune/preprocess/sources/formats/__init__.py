"""A reader for each file format. records.py names them."""
