"""Goes from a cursor to a suggestion, for `serve`, `evaluate` and `tune`. Start reading at completer.py."""
