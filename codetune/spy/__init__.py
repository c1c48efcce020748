"""Python to SPy and back: the same syntax tree in fewer tokens."""

from codetune.spy.decoder import Decoded, decode, decode_leniently
from codetune.spy.encoder import encode

__all__ = ["Decoded", "decode", "decode_leniently", "encode"]
