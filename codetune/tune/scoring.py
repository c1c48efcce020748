"""Asks the models about the gaps. What is finished is kept in checks.json, so that a kill loses one cell at most."""

import functools
import hashlib
import json
from dataclasses import astuple, replace
from pathlib import Path
from typing import NamedTuple

from codetune.completion.policy import Policy
from codetune.completion.prompts import Prompter
from codetune.evaluate.completion import Check, GapFiller
from codetune.evaluate.gaps import Gap
from codetune.files import read_json, write_text
from codetune.inference.generator import Generator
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
    def __init__(self, gaps: list[Gap], policy: Policy, out: Path, on_progress: OnProgress) -> None:
        # Neighbours share the model's cache.
        self.gaps = sorted(gaps, key=lambda gap: (gap.path, len(gap.prefix)))
        self._policy = policy
        self._file = out / CHECKS
        self._on_progress = on_progress
        self._generator = functools.lru_cache(1)(lambda model: Generator(find_model(model), False))
        self._digest = _digest(policy, self.gaps)
        self._stored = read_json(self._file).get(self._digest, {})

    def checks_of(self, model: str, name: str) -> dict[Asking, list[Check]]:
        """Check a model in each way of asking. The first is the usual one: no retrieval, and any suffix it takes."""
        takes_suffix = Prompter(self._generator(model)).takes_suffix(None)
        suffixes = [True, False] if takes_suffix else [False]
        askings = [Asking(model, retrieval, suffix) for suffix in suffixes for retrieval in (False, True)]
        return {asking: self._checks(asking, name) for asking in askings}

    def answers(self, asking: Asking, gaps: list[Gap]) -> list[str]:
        filler = self._filler(asking)
        return [filler.answer(gap, asking.has_retrieval) for gap in gaps]

    def _checks(self, asking: Asking, name: str) -> list[Check]:
        key = json.dumps(asking)
        if key not in self._stored:
            filler = self._filler(asking)
            phase = f"Scoring the {name} model"
            phase += " with retrieval" if asking.has_retrieval else " alone"
            phase += ", on both sides" if asking.sees_suffix else ""
            checks: list[Check] = []
            for gap in self.gaps:
                checks.append(filler.check(gap, asking.has_retrieval))
                self._on_progress(Progress(phase, len(checks), len(self.gaps), "gaps"))
            self._stored[key] = checks
            write_text(self._file, json.dumps({self._digest: self._stored}))
        return [Check(*check) for check in self._stored[key]]

    def _filler(self, asking: Asking) -> GapFiller:
        return GapFiller(
            self._generator(asking.model), replace(self._policy, suffix=asking.sees_suffix), _GREEDY
        )


def _digest(policy: Policy, gaps: list[Gap]) -> str:
    """Return a hash of all that the checks depend on, apart from the model."""
    digest = hashlib.sha256(json.dumps(astuple(policy)).encode())
    for gap in gaps:
        digest.update(json.dumps([gap.path, gap.prefix, gap.middle, gap.suffix]).encode())
    for repository in dict.fromkeys(gap.repository for gap in gaps):
        for file in repository:
            digest.update(json.dumps([file.path, file.text]).encode())
    return digest.hexdigest()
