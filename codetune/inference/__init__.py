"""Runs a model, here or in another server. It takes ids, and gives ids with their chances."""
