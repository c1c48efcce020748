"""Python to SPy and back: the same syntax tree in fewer tokens."""

from codetune.spy.encoder import encode

__all__ = ["encode"]
