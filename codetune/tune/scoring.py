"""Has the test typed with each model, for as long as the clock allows. checks.json keeps that over a kill."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import pydantic

from codetune.completion.policy import MIN_CONFIDENCE, policy_of
from codetune.evaluate.figures import Typing
from codetune.evaluate.gaps import Gap, by_file
from codetune.evaluate.typist import TypedGap, Typist
from codetune.files import read_json, write_text
from codetune.inference.generator import Generator
from codetune.inference.sampling import Sampling
from codetune.progress import OnProgress, Progress
from codetune.tune.clock import Clock

CHECKS = "checks.json"
CONFIDENCES = (0.4, 0.5, MIN_CONFIDENCE, 0.7, 0.8)
GREEDY = Sampling(max_new_tokens=64)

_FEWEST_RIGHT = 0.5  # Of the suggestions.
_SHARE_FOR_CHOOSING = 0.25  # Of the files, and of the first model's time.
_FEWEST_FILES = 2  # In each part.
_TIMED_FILES = 12  # The first line of so many is typed as in an editor, to learn the wait.
_CHOOSING = "choosing"  # The key under which the first model leaves the count of those files.
_TYPED = pydantic.TypeAdapter(list[TypedGap])


class Scored(NamedTuple):
    """One way of completing, at the least confidence that the first part of the test chose for it."""

    choosing: Typing
    reporting: Typing
    sees_suffix: bool


class Scorer:
    def __init__(self, gaps: list[Gap], code: str, out: Path, clock: Clock, on_progress: OnProgress) -> None:
        """`code` is a hash of the source."""
        self._files = by_file(gaps)
        self._clock = clock
        self._on_progress = on_progress
        self._file = out / CHECKS
        places = [(gap.path, gap.line) for gap in gaps]
        self._digest = hashlib.sha256(json.dumps([code, places, astuple(policy_of())]).encode()).hexdigest()
        self._stored = read_json(self._file).get(self._digest, {})
        self.seconds = 0.0  # That typing has taken, also before a kill.

    def score(
        self,
        generator: Generator,
        name: str,
        retrievals: list[bool],
        until: float,
        on_file: Callable[[list[Typing]], None] = lambda typings: None,
    ) -> list[Scored]:
        """Score a model with retrieval or without, or both, until the clock shows `until`.

        The test then ends with the last file that was typed. `on_file` gets each way's typing so far.
        """
        typists = [Typist(generator, policy_of(), GREEDY, retrieves) for retrieves in retrievals]
        keys = [json.dumps([generator.files.id, retrieves]) for retrieves in retrievals]
        total = sum(map(len, self._files))
        gaps: list[Gap] = []
        typed: list[list[TypedGap]] = [[] for _ in typists]
        choosing = self._stored.get(_CHOOSING) or max(
            int(_SHARE_FOR_CHOOSING * len(self._files)), _FEWEST_FILES
        )
        end_of_choosing = self._clock.used + _SHARE_FOR_CHOOSING * (until - self._clock.used)
        for number, file in enumerate(self._files[:choosing]):
            if (
                _CHOOSING not in self._stored
                and number >= _FEWEST_FILES
                and self._clock.used > end_of_choosing
            ):
                choosing = number
                break
            gaps += file
            for typist, key, of_way in zip(typists, keys, typed, strict=True):
                of_way += self._type_file(typist, key, file, CONFIDENCES, is_timed=False)
            on_file([Typing(gaps, of_way, MIN_CONFIDENCE) for of_way in typed])
            self._on_progress(Progress(f"Typing with the {name} model", len(gaps), total, "lines"))
        self._stored[_CHOOSING] = choosing
        chosen = [_at_the_best_confidence(gaps, of_way) for of_way in typed]

        reports = [Typing([], [], typing.min_confidence) for typing in chosen]
        seconds_of_a_file = 0.0
        for number, file in enumerate(self._files[choosing:]):
            started = self._clock.used
            if number >= _FEWEST_FILES and started + seconds_of_a_file > until:
                del self._files[choosing + number :]
                break
            for typist, key, report in zip(typists, keys, reports, strict=True):
                report.gaps.extend(file)
                report.typed.extend(
                    self._type_file(typist, key, file, (report.min_confidence,), number < _TIMED_FILES)
                )
            seconds_of_a_file = self._clock.used - started
            on_file(reports if len(reports[0].gaps) > len(gaps) else chosen)
            done = len(gaps) + len(reports[0].gaps)
            self._on_progress(Progress(f"Typing with the {name} model", done, total, "lines"))
        return [Scored(*parts, typists[0].sees_suffix) for parts in zip(chosen, reports, strict=True)]

    def _type_file(
        self, typist: Typist, way: str, gaps: list[Gap], confidences: tuple[float, ...], is_timed: bool
    ) -> list[TypedGap]:
        key = json.dumps([way, gaps[0].path, confidences])
        if key not in self._stored:
            started = self._clock.used
            typed = [typist.type_gap(gap, confidences, is_timed and gap is gaps[0]) for gap in gaps]
            self._stored[key] = {
                "typed": _TYPED.dump_python(typed, mode="json"),
                "seconds": self._clock.used - started,
            }
            write_text(self._file, json.dumps({self._digest: self._stored}))
        self.seconds += self._stored[key]["seconds"]
        return _TYPED.validate_python(self._stored[key]["typed"])


def on_the_same_lines(ways: list[Scored]) -> list[Scored]:
    """Cut the reports to the shortest, since the time may have ended sooner for a later model."""
    count = min(len(way.reporting.gaps) for way in ways)
    return [way._replace(reporting=way.reporting.first(count)) for way in ways]


def _at_the_best_confidence(gaps: list[Gap], typed: list[TypedGap]) -> Typing:
    """Save the most characters while half of the suggestions are right. Of equals, take the nearest to the usual."""
    typings = [Typing(gaps, typed, least) for least in CONFIDENCES]
    sound = [typing for typing in typings if (right := typing.right()) is None or right >= _FEWEST_RIGHT]
    return max(
        sound or typings[-1:],
        key=lambda typing: (sum(typing.saved), -abs(typing.min_confidence - MIN_CONFIDENCE)),
    )
