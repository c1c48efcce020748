"""From a checkpoint to final/, for transformers and for other runtimes."""
