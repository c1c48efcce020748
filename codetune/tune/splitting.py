"""Chooses the files of the test, and keeps their copies from the model and the retriever."""

import itertools
from collections.abc import Iterable
from typing import Literal

import numpy as np

from codetune.draws import draw
from codetune.preprocess.curation.contamination import HeldOut, runs_of
from codetune.preprocess.dedup.known import text_key
from codetune.preprocess.dedup.minhash import NearSet, shingles_of, signatures_of
from codetune.sources.checkouts import History
from codetune.sources.document import Document

_WANTED_FILES = 10
_FEWEST_NEW_FILES = 4  # With fewer, the intervals would be too wide to say anything.
_LARGEST_SHARE = 0.2  # Of the characters.
_FEWEST_CHARACTERS = 400  # A shorter file, such as an __init__.py that only imports, says little of a model.


def hold_out(documents: list[Document], history: History) -> tuple[list[Document], Literal["commit", "file"]]:
    """Return the files that the newest commits added, or if those are too few, some that are drawn by their paths."""
    room = _LARGEST_SHARE * sum(document.characters for document in documents)
    drawn = sorted(documents, key=lambda document: draw(0, "validation", document.location.encode()))

    def age(document: Document) -> int:
        return history.added[document.location]

    added = sorted((document for document in drawn if document.location in history.added), key=age)
    newest: list[Document] = []
    for _, group in itertools.groupby(added, age):
        of_commit = list(group)
        fitting = _first_that_fit(of_commit, room, _WANTED_FILES - _long_files(newest))
        newest += fitting
        room -= sum(document.characters for document in fitting)
        if len(fitting) < len(of_commit):  # Training would then see a file that is newer than the next ones.
            break
    if _long_files(newest) >= _FEWEST_NEW_FILES:
        return newest, "commit"
    room += sum(document.characters for document in newest)
    return _first_that_fit(filter(_is_long, drawn), room, _WANTED_FILES), "file"


def apart_from(held_out: list[Document], documents: list[Document]) -> list[Document]:
    """Return the documents that are neither held out, nor copies of such files as --decontaminate finds them."""
    shingles = [shingles_of(document.text) for document in held_out]
    keys = np.array([text_key(str(document.content_hash)) for document in held_out], np.uint64)
    index = HeldOut(np.sort(keys), NearSet.of(signatures_of(shingles)), np.sort(runs_of(shingles)))
    return [
        document
        for document, is_found in zip(documents, index.found_in(documents), strict=True)
        if not is_found
    ]


def _first_that_fit(documents: Iterable[Document], room: float, wanted: int) -> list[Document]:
    """Take files until `wanted` of them are long, and pass over one that would exceed `room` characters."""
    chosen = []
    for document in documents:
        if wanted > 0 and document.characters <= room:
            chosen.append(document)
            room -= document.characters
            if _is_long(document):
                wanted -= 1
    return chosen


def _is_long(document: Document) -> bool:
    return document.characters >= _FEWEST_CHARACTERS


def _long_files(documents: list[Document]) -> int:
    return sum(map(_is_long, documents))
