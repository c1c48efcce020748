"""A program and a conversation that a tiny model learns by heart."""

PROGRAM = 'def total(data, size):\n    """Add the data."""\n    if size >= 0:\n        return data\n    return None\n'
TURNS = [("user", "Add."), ("assistant", "return a + b"), ("user", "Again."), ("assistant", "total(é)")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
