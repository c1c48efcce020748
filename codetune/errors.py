"""Failures that the user can mend. Each message says what went wrong, where, and what to do."""


class CodetuneError(Exception):
    """The work could not be done. The command exits with 1."""


class UsageError(CodetuneError):
    """The options make no sense, alone or together. The command exits with 2."""


class NothingNewError(CodetuneError):
    """The previous folders hold all that there is to train on, so none was written. The command exits with 0."""


def first_line(error: BaseException) -> str:
    """Return an error's first line, to quote in a message of ours. A mere heading comes with the next two lines."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    is_only_a_heading = lines[0].endswith(":") or "validation error" in lines[0]
    if is_only_a_heading:
        return " ".join(line.strip() for line in lines[:3]).rstrip(".")[:300]
    return lines[0].rstrip(".")
