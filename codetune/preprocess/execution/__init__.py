"""Where the phases run, and how they resume."""
