"""`evaluate --benchmark completion`: gaps.py cuts them, asking.py fills them, and scoring.py judges."""
