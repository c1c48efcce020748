"""Generating with a model, for `generate` and `evaluate`."""
