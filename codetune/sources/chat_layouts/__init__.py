"""Chat layouts. Each provider's file reads its parts and tools, and turns.py makes messages of them."""
