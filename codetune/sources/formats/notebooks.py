"""Reads a Jupyter notebook as one source file: its code cells, with IPython's own commands made comments."""

import json
import re

from codetune.sources.document import Document
from codetune.sources.languages import PYTHON, canonical
from codetune.spy.grammar import depth_change
from codetune.spy.literals import lift
from codetune.spy.syntax import is_python

LARGEST = 64_000_000  # Bytes. Outputs make a notebook far larger than its code.

_COMMAND = re.compile(r"([ \t]*)((?:[\w, ]+=\s*)?[%!].*|\??[\w.]+\?+\s*|(?:pip|conda) install .*)", re.DOTALL)
_RUNS_PYTHON = ("%%time", "%%capture", "%%prun")


def is_notebook(name: str) -> bool:
    return name.strip().lower().endswith(".ipynb")


def read_notebook(document: Document) -> None:
    """Replace the document's JSON by its code and set its language, or drop it if it is no valid notebook."""
    try:
        notebook = json.loads(document.text)
        about = notebook.get("metadata", {})
        language = about.get("kernelspec", {}).get("language") or about.get("language_info", {}).get("name")
        document.language = canonical(language or PYTHON)
        sources = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
        cells = [_plain(cell) if document.language == PYTHON else cell for cell in sources if cell.strip()]
        document.change("\n".join(cell.strip("\n") + "\n" for cell in cells), "notebook_code_cells")
        document.text.encode()  # Raises on a lone surrogate, which JSON can spell.
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        document.text = ""
        document.dropped = "bad_record"


def _plain(cell: str) -> str:
    """Return a cell as plain Python, with its magics and shell commands made comments."""
    if is_python(cell):
        return cell
    if cell.lstrip().startswith("%%") and not cell.lstrip().startswith(_RUNS_PYTHON):
        return "".join(f"# {line}" for line in cell.splitlines(keepends=True))
    lines: list[str] = []
    start = 0  # The first line after the latest command.
    is_continued = False  # Whether the previous line was a command that ended in a backslash.
    for line in cell.splitlines(keepends=True):
        found = _COMMAND.fullmatch(line)
        if is_continued or (found and _is_between_statements("".join(lines[start:]))):
            indent = found[1] if found and not is_continued else ""
            filler = "pass  " if indent else ""  # A block may not be left empty.
            line = f"{indent}{filler}# {line[len(indent) :]}"
            start = len(lines) + 1
            is_continued = line.rstrip().endswith("\\")
        lines.append(line)
    return "".join(lines)


def _is_between_statements(python: str) -> bool:
    lifted = lift(python)
    return not lifted.unclosed and depth_change(lifted.skeleton) <= 0 and not lifted.skeleton.endswith("\\\n")
