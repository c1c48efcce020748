"""The model that is trained: its weights, adapters, new tokens and memory."""
