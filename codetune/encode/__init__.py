"""Turns a document or a prompt into token ids, the same way for training and for inference."""
