"""A model's files, tokenizer and traits, and the folder of a run."""
