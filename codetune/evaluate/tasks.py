"""HumanEval's and MBPP's tasks: what a model is asked, where its answer ends, and the tests for it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError
from codetune.sources.open import read_records
from codetune.spy.literals import lift, restore

_ON_THE_HUB = {"humaneval": "openai/openai_humaneval", "mbpp": "google-research-datasets/mbpp"}
_FUTURE = re.compile(r"^from __future__ import [\w, ]+\n", re.MULTILINE)  # Must open the program.
_FENCED = re.compile(r"```[^\n]*\n(.*?)(?:```|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Task:
    id: str | int
    prompt: str  # Unfinished Python.
    tests: str
    function: str | None  # The name of the function to finish. None in MBPP, which begins none.

    @property
    def request(self) -> str:
        """Return the task as it is put to a model that converses."""
        return f"Complete this Python code. Reply with all of it, in one code block.\n\n```python\n{self.prompt}```"

    def solution_in_answer(self, answer: str) -> str:
        """Return the prompt followed by the code in a chat answer, since that code may need the prompt's imports."""
        found = _FENCED.search(answer)
        code = found[1] if found else answer
        return "".join([*_FUTURE.findall(code), self.prompt, "\n", _FUTURE.sub("", code)])

    def solution_in_code(self, python: str) -> str | None:
        """Cut a prompt and its continuation at the solution's end, or return None if nothing follows that yet."""
        lifted = lift(python)  # Its `skeleton` lacks the literals, so nothing inside a string can match.
        if self.function:  # It ends before the next line that is not indented and closes no bracket.
            solution = rf"^def {re.escape(self.function)}\b.*?\n(?=[^\s)\]}}])"
        else:  # The model's own functions end before a top-level test, class, string or code fence.
            solution = r'^def .*?\n(?=(?:assert|print|if|class)\b|["`])'
        found = re.search(solution, lifted.skeleton_with_open_string, re.MULTILINE | re.DOTALL)
        if not found:
            return None
        return restore(lifted.skeleton[: found.end()], lifted.literals).rstrip() + "\n"


def read_tasks(name: str, limit: int | None) -> list[Task]:
    source = name if Path(name).exists() else _ON_THE_HUB.get(name.lower(), name)
    try:
        tasks = list(map(_task, read_records(source, "test")[:limit]))
    except (KeyError, IndexError, TypeError) as error:
        raise CodetuneError(
            f"{name} has a record that is not like HumanEval's or MBPP's ({error!r}). Check --benchmark."
        ) from error
    if not tasks:
        raise CodetuneError(f"{name} has no tasks. Check --benchmark.")
    return tasks


def _task(record: dict[str, Any]) -> Task:
    """Read a record of HumanEval, or one of MBPP, which has a `test_list` and whose prose is put in a docstring."""
    if "test_list" not in record:
        function = record["entry_point"]
        return Task(record["task_id"], record["prompt"], f"{record['test']}\ncheck({function})\n", function)
    tests = [*record.get("test_imports", []), record.get("test_setup_code", ""), *record["test_list"]]
    description = record.get("text") or record["prompt"]  # MBPP's two editions name it differently.
    # The first test tells the model what to call its function.
    asked = f"{description}\n{record['test_list'][0]}".replace('"""', "'''")
    prefix = "r" if "\\" in asked else ""
    return Task(record["task_id"], f'{prefix}"""\n{asked}\n"""\n', "\n".join(tests) + "\n", function=None)
