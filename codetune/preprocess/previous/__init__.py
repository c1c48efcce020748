"""Other shard folders as a run's input: --previous, and --decontaminate on a folder."""
