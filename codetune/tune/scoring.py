"""Asks the models about the gaps. What is finished is kept in checks.json, so that a kill loses one cell at most."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from codetune.evaluate.completion import Check, Completer
from codetune.evaluate.gaps import Gap
from codetune.files import read_json, write_text
from codetune.inference.generator import Generator
from codetune.inference.prompts import Prompter
from codetune.inference.sampling import Sampling
from codetune.models.files import find_model
from codetune.progress import OnProgress, Progress

CHECKS = "checks.json"

_GREEDY = Sampling(max_new_tokens=64)


class Asking(NamedTuple):
    model: str
    has_retrieval: bool
    sees_suffix: bool


class Scorer:
    def __init__(self, gaps: list[Gap], retrieval_tokens: int, out: Path, on_progress: OnProgress) -> None:
        # Neighbours share the model's cache.
        self.gaps = sorted(gaps, key=lambda gap: (gap.path, len(gap.prefix)))
        self._retrieval_tokens = retrieval_tokens
        self._file = out / CHECKS
        self._on_progress = on_progress
        self._generator = functools.lru_cache(1)(lambda model: Generator(find_model(model), False))
        questions = json.dumps([retrieval_tokens, *map(dataclasses.astuple, self.gaps)])
        self._digest = hashlib.sha256(questions.encode()).hexdigest()
        self._stored = read_json(self._file).get(self._digest, {})

    def checks_of(self, model: str, name: str) -> dict[Asking, list[Check]]:
        """Check a model in each way of asking. The first is the usual one: no retrieval, and any suffix it takes."""
        takes_suffix = Prompter(self._generator(model)).takes_suffix(None)
        suffixes = [True, False] if takes_suffix else [False]
        askings = [Asking(model, retrieval, suffix) for suffix in suffixes for retrieval in (False, True)]
        return {asking: self._checks(asking, name) for asking in askings}

    def answers(self, asking: Asking, gaps: list[Gap]) -> list[str]:
        return list(self._completer(asking).answers(gaps, self._budget(asking), batch_size=1))

    def _checks(self, asking: Asking, name: str) -> list[Check]:
        key = json.dumps(asking)
        if key not in self._stored:
            completer = self._completer(asking)
            phase = f"Scoring the {name} model"
            phase += " with retrieval" if asking.has_retrieval else " alone"
            phase += ", on both sides" if asking.sees_suffix else ""
            checks: list[Check] = []
            for gap in self.gaps:
                checks.append(completer.check(gap, self._budget(asking)))
                self._on_progress(Progress(phase, len(checks), len(self.gaps), "gaps"))
            self._stored[key] = checks
            write_text(self._file, json.dumps({self._digest: self._stored}))
        return [Check(*check) for check in self._stored[key]]

    def _completer(self, asking: Asking) -> Completer:
        return Completer(self._generator(asking.model), _GREEDY, asking.sees_suffix)

    def _budget(self, asking: Asking) -> int:
        return self._retrieval_tokens if asking.has_retrieval else 0
