"""The commands. Each parses its options, calls one function and prints the result."""

from codetune.cli.application import app, main

__all__ = ["app", "main"]
