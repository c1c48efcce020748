"""From shard folders to batches."""
