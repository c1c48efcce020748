"""From a document or a prompt to token ids, the same way for training and for inference."""
