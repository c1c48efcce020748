"""Types the test with each model while time allows. The results go to checks.json, so a killed run can resume.

The first model that is scored settles which files and lines the test has. Later models may stop sooner.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import astuple, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import pydantic

from codetune.completion.policy import MIN_CONFIDENCE, policy_of
from codetune.evaluate.figures import Typing
from codetune.evaluate.gaps import Gap, by_file
from codetune.evaluate.typist import TypedGap, Typist, Way
from codetune.files import read_json, write_text
from codetune.inference.generator import Generator
from codetune.inference.sampling import Sampling
from codetune.progress import OnProgress, Progress
from codetune.tune.clock import Clock

CHECKS = "checks.json"
CONFIDENCES = (0.4, 0.5, MIN_CONFIDENCE, 0.7, 0.8)
GREEDY = Sampling(max_new_tokens=64)

_FEWEST_RIGHT = 0.5  # Of the suggestions.
_SHARE_FOR_CHOOSING = 0.2  # Of the lines, and of the first model's time.
_SAFE_LEAD = 0.15  # Of the time. Only so far ahead of schedule are all the gaps of a long file typed.
_FEWEST_FILES = 2  # In each part.
_TIMED_FILES = 6  # In so many files, the last gap is also typed as in an editor, to measure the wait.
_CHOOSING = "choosing"  # The key in checks.json for the number of files in the first part.
_TYPED = pydantic.TypeAdapter(list[list[TypedGap]])

OnTypings = Callable[[list[Typing]], None]


class _TypeFile(Protocol):
    def __call__(self, gaps: list[Gap], ways: list[Way], is_timed: bool) -> list[list[TypedGap]]:
        """Type a file's gaps in each way. To save time, this may remove some gaps from the caller's list."""


class Scored(NamedTuple):
    """One way of completing, at the least confidence that the first part of the test chose for it."""

    choosing: Typing
    reporting: Typing
    sees_suffix: bool


class Scorer:
    """Types the test in two parts. The first chooses each way's confidence, and the second gives the figures."""

    def __init__(self, gaps: list[Gap], code: str, out: Path, clock: Clock, on_progress: OnProgress) -> None:
        """Reuse the results in `out`/checks.json if they are for the same gaps, policy and `code` (a source hash)."""
        self._files = by_file(gaps)
        self._clock = clock
        self._on_progress = on_progress
        self._file = out / CHECKS
        places = [(gap.path, gap.line) for gap in gaps]
        self._digest = hashlib.sha256(json.dumps([code, places, astuple(policy_of())]).encode()).hexdigest()
        self._stored = read_json(self._file).get(self._digest, {})
        self.seconds = 0.0  # The time spent typing, including that of reused results.

    def score(
        self,
        generator: Generator,
        name: str,
        retrievals: list[bool],
        until: float,
        on_file: OnTypings = lambda typings: None,
    ) -> list[Scored]:
        """Score a model in one way for each entry of `retrievals`: with retrieval if it is True, else without.

        Typing stops when the clock nears `until`. `name` labels the progress. After each file of the first part,
        `on_file` gets each way's results so far.
        """
        typist = Typist(generator, policy_of(), GREEDY)
        total = sum(map(len, self._files))
        done: list[Gap] = []
        started = self._clock.used

        def type_file(gaps: list[Gap], ways: list[Way], is_timed: bool) -> list[list[TypedGap]]:
            if self._clock.allowed < math.inf:
                time_used = self._clock.used - started
                is_ahead = time_used < (len(done) / total - _SAFE_LEAD) * (until - started)
                # Changed in place, so that the caller counts only the gaps that are typed.
                gaps[:] = self._affordable(typist, gaps, is_ahead)
            typed = self._typed(typist, generator.files.id, gaps, ways, is_timed)
            done.extend(gaps)
            self._on_progress(Progress(f"Typing with the {name} model", len(done), total, "lines"))
            return typed

        chosen = self._choose(type_file, retrievals, until, on_file)
        ways = [
            Way(retrieves, (typing.min_confidence,))
            for retrieves, typing in zip(retrievals, chosen, strict=True)
        ]
        reports = self._report(type_file, ways, until)
        return [Scored(*parts, typist.sees_suffix) for parts in zip(chosen, reports, strict=True)]

    def _choose(
        self, type_file: _TypeFile, retrievals: list[bool], until: float, on_file: OnTypings
    ) -> list[Typing]:
        """Type the first part of the test, and return it at each way's best confidence."""
        ways = [Way(retrieves, CONFIDENCES) for retrieves in retrievals]
        typings = [Typing([], [], MIN_CONFIDENCE) for _ in ways]
        # Only the first model may end this part early. It stores how many files it typed.
        is_settled = _CHOOSING in self._stored
        count = self._stored.get(_CHOOSING, self._files_for_choosing())
        end = self._clock.used + _SHARE_FOR_CHOOSING * (until - self._clock.used)
        for number, file in enumerate(self._files[:count]):
            if not is_settled and number >= _FEWEST_FILES and self._clock.used > end:
                count = number
                break
            typed = type_file(file, ways, is_timed=False)
            _extend(typings, file, typed)
            on_file(typings)
        self._stored[_CHOOSING] = count
        return list(map(_at_the_best_confidence, typings))

    def _files_for_choosing(self) -> int:
        """Return how many of the first files hold no more than their share of the lines."""
        lines_so_far = itertools.accumulate(map(len, self._files))
        most = _SHARE_FOR_CHOOSING * sum(map(len, self._files))
        return max(len([lines for lines in lines_so_far if lines <= most]), _FEWEST_FILES)

    def _report(self, type_file: _TypeFile, ways: list[Way], until: float) -> list[Typing]:
        """Type the second part of the test. Files that no longer fit in the time are dropped for later models too."""
        first = self._stored[_CHOOSING]
        typings = [Typing([], [], way.confidences[0]) for way in ways]
        seconds_of_a_file = 0.0
        for number, file in enumerate(self._files[first:]):
            started = self._clock.used
            if number >= _FEWEST_FILES and started + seconds_of_a_file > until:
                del self._files[first + number :]
                break
            typed = type_file(file, ways, is_timed=number < _TIMED_FILES)
            _extend(typings, file, typed)
            seconds_of_a_file = self._clock.used - started
        return typings

    def _affordable(self, typist: Typist, gaps: list[Gap], is_ahead: bool) -> list[Gap]:
        """Return all of a file's gaps if typing is ahead of schedule, or else the quick ones that share a cache.

        The choice is stored, so later models get the same gaps.
        """
        key = json.dumps(["lines", gaps[0].path])
        if key not in self._stored:
            picked = gaps if is_ahead else typist.most_with_one_start(gaps)
            self._stored[key] = [gap.line for gap in picked]
        return [gap for gap in gaps if gap.line in self._stored[key]]

    def _typed(
        self, typist: Typist, model: str, gaps: list[Gap], ways: list[Way], is_timed: bool
    ) -> list[list[TypedGap]]:
        """Return a file's typed gaps for each way. They are typed and stored unless checks.json has them."""
        key = json.dumps([model, gaps[0].path, gaps[0].line, len(gaps), ways])
        if key not in self._stored:
            started = self._clock.used
            typed = typist.type_gaps(gaps, ways)
            if is_timed:
                for way, of_way in zip(ways, typed, strict=True):
                    of_way[-1] = replace(of_way[-1], waits=typist.waits_in(gaps[-1], way))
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


def _extend(typings: list[Typing], gaps: list[Gap], typed: list[list[TypedGap]]) -> None:
    for typing, of_way in zip(typings, typed, strict=True):
        typing.gaps.extend(gaps)
        typing.typed.extend(of_way)


def _at_the_best_confidence(typing: Typing) -> Typing:
    """Return the typing at the confidence that saves most while at least half of the suggestions are right.

    A tie goes to the confidence nearest the default. If none gets half right, the highest confidence is taken.
    """
    options = [typing._replace(min_confidence=least) for least in CONFIDENCES]
    sound = [option for option in options if (right := option.right()) is None or right >= _FEWEST_RIGHT]
    if not sound:
        return options[-1]
    return max(sound, key=lambda option: (sum(option.saved), -abs(option.min_confidence - MIN_CONFIDENCE)))
