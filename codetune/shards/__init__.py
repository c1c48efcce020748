"""The folder that passes from preprocessing to training. docs/format.md specifies it."""
