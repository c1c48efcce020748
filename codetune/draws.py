"""Seeded choices that are the same on any machine."""

import hashlib


def draw(seed: int, purpose: str, content: bytes) -> float:
    """Return a number in [0, 1) that stands in for chance, so that choices depend on no order, worker or clock."""
    digest = hashlib.sha256(f"{seed} {purpose} ".encode() + content).digest()
    return (int.from_bytes(digest[:8]) >> 11) / (1 << 53)  # A float holds 53 of these 64 bits exactly.
