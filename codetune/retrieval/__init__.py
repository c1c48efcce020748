"""Finds the code in a repository that helps to complete a line. Start reading at index.py."""
