"""--repo-context: the map phase stores each file so that it can be read alone, and the pack phase joins them.

A piece is up to one row of one repository: an opening that names it, then files, each after a header with its path.
A window is the documents of one shard. Its files may lie in the scratch file of any unit of the source, so each file
is read alone and has its own checksum.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import orjson
import xxhash

from codetune.arrays import Array
from codetune.encode.fim import FimOptions, Infiller
from codetune.encode.repository import Headers
from codetune.encode.text import TextEncoder
from codetune.errors import CodetuneError
from codetune.models.tokenizer import Tokenizer
from codetune.preprocess.execution.scratch import CHECKSUM_BYTES, Scratch
from codetune.sources.document import Document
from codetune.sources.imports import imports_of, in_order

_LEAST_START = 16  # Tokens of a file that are worth starting it with, at the end of a row.
_OPENINGS_CACHED = 1024


class Part(NamedTuple):
    """The tokens that one document has in one piece."""

    id: int
    tokens: Array


class StoredFile(NamedTuple):
    repo: int  # A hash that the files of one repository share.
    path: str
    imports: list[str]
    opening: list[int]  # The ids that open each piece, and name the repository.
    header: list[int]  # The ids that stand before each part of this file, and name it.
    gaps: list[int]  # The lengths of its fill-in-the-middle examples, which are never cut.
    tokens: Array

    def sequences(self) -> list[Array]:
        """Return its fill-in-the-middle examples, or else all its tokens as one."""
        if not self.gaps:
            return [self.tokens]
        return np.split(self.tokens, np.cumsum(self.gaps)[:-1])


class _NumberedFile(NamedTuple):
    id: int
    file: StoredFile


class FileEncoder:
    """Turns a tokenized file into the bytes of a `StoredFile`, which `read_files` reads back."""

    def __init__(
        self, tokenizer: Tokenizer, encoder: TextEncoder, infiller: Infiller | None, fim: FimOptions
    ) -> None:
        self._headers = Headers(tokenizer, encoder, fim.seq_length)
        # A file follows its header, so it must not get an opening space.
        self.encoder = self._headers.encoder
        self._opening = functools.lru_cache(_OPENINGS_CACHED)(
            lambda repo: self._headers.opening(repo).tolist()
        )
        self._infiller = infiller
        self._fim = fim
        self._bos_length = len(encoder.bos)

    def stored(self, document: Document, ids: Array) -> Array:
        """Return a file as bytes: a line of JSON, its tokens and a checksum. Set the document's `repo_key` and sizes.

        The tokens are `ids`, unless the file is drawn for fill-in-the-middle, whose examples then replace them.
        """
        # Without a repository, a file's source stands in for one. A document that also lacks a path stands alone.
        repo = document.repo or (document.source if document.path else None)
        document.repo_key = xxhash.xxh3_64_intdigest(repo.encode()) if repo else document.key
        if examples := self._examples(document, len(ids)):
            header, _ = self._headers.of_file(document.path, has_gap=True)
            ids = np.concatenate(examples)
            document.changes.append("fim")
        else:
            header, _ = self._headers.of_file(document.path)
        gaps = [len(example) for example in examples]
        path = document.path or ""
        facts = {
            "repo": document.repo_key,
            "path": path,
            "imports": imports_of(path, document.plain_text),
            "opening": self._opening(repo),
            "header": header.tolist(),
            "gaps": gaps,
        }
        data = orjson.dumps(facts) + b"\n" + ids.tobytes()
        header_count = max(len(gaps), 1)  # Each example has its own.
        document.lengths = (len(ids) + len(header) * header_count,)
        document.stored_bytes = len(data) + CHECKSUM_BYTES
        return np.frombuffer(data + xxhash.xxh3_64_digest(data), np.uint8)

    def _examples(self, document: Document, length: int) -> list[Array]:
        """Return the fill-in-the-middle examples of a file of `length` tokens, if any, without their BOS and EOS."""
        if not self._infiller:
            return []
        _, path_in_prefix = self._headers.of_file(document.path, has_gap=True)
        # An example takes half a row at most, which leaves room for other files before it.
        options = self._fim._replace(seq_length=self._fim.seq_length // 2, as_editors=True)
        examples = self._infiller.examples(document.text, length, document.key, options, path_in_prefix)
        end = -1 if self._infiller.ends_with_eos else None
        return [example[self._bos_length : end] for example in examples or []]


def read_files(scratch: Scratch, spans: Array, dtype: np.dtype[np.generic]) -> Iterator[StoredFile]:
    """Yield the file at each span. Spans are sorted by unit. A damaged scratch file is deleted, to be redone."""
    changes_of_unit = np.flatnonzero(np.diff(spans["unit"])) + 1
    for in_unit in np.split(spans, changes_of_unit):
        path = scratch.tokens(int(in_unit["unit"][0]))
        with path.open("rb") as file:
            for start, length in in_unit[["start", "length"]].tolist():
                file.seek(start)
                data = file.read(length - CHECKSUM_BYTES)
                if xxhash.xxh3_64_digest(data) != file.read(CHECKSUM_BYTES):
                    path.unlink(missing_ok=True)
                    raise CodetuneError(f"{path} was damaged. Run the same command again to redo that part.")
                facts, _, tokens = data.partition(b"\n")
                yield StoredFile(**orjson.loads(facts), tokens=np.frombuffer(tokens, dtype))


def joined_files(ids: Array, files: list[StoredFile], seq_length: int, eos: int) -> Iterator[list[Part]]:
    """Yield the pieces of a window, one repository after another, with each file after those that it imports."""
    repos = defaultdict(list)
    for number, file in zip(ids.tolist(), files, strict=True):
        repos[file.repo].append(_NumberedFile(number, file))
    for members in repos.values():
        paths = [member.file.path for member in members]
        imports = [member.file.imports for member in members]
        ordered = [members[index] for index in in_order(paths, imports)]
        yield from _pieces(ordered, seq_length, eos)


def _pieces(files: list[_NumberedFile], seq_length: int, eos: int) -> Iterator[list[Part]]:
    """Yield pieces that fill rows with one repository's files. A piece ends with EOS unless it cuts a file.

    A file that does not fit is cut at the row's end, and goes on in the next piece under its header again. It moves
    whole to the next piece instead if little room is left, as does a fill-in-the-middle example.
    """
    dtype = files[0].file.tokens.dtype
    opening = np.array(files[0].file.opening, dtype)
    piece: list[Part] = []
    for number, file in files:
        header = np.array(file.header, dtype)
        for unplaced in file.sequences():
            while len(unplaced):
                if not piece:
                    piece_length = len(opening)
                room = seq_length - piece_length - len(header)
                fits_with_eos = len(unplaced) < room
                may_be_cut_here = not file.gaps and room >= _LEAST_START
                if piece and not fits_with_eos and not may_be_cut_here:
                    yield closed(piece, opening, eos)
                    piece = []
                    continue
                # A cut leaves at least one token to stand before the EOS.
                count = len(unplaced) if fits_with_eos else min(room, len(unplaced) - 1)
                piece.append(Part(number, np.concatenate([header, unplaced[:count]])))
                piece_length += len(header) + count
                unplaced = unplaced[count:]
                if len(unplaced):
                    yield closed(piece, opening, eos=None)
                    piece = []
    if piece:
        yield closed(piece, opening, eos)


def closed(parts: list[Part], opening: Array, eos: int | None) -> list[Part]:
    """Return a piece's parts with its opening before the first, and any EOS after the last."""
    first = parts[0]
    parts[0] = Part(first.id, np.concatenate([opening, first.tokens]))
    if eos is not None:
        last = parts[-1]
        parts[-1] = Part(last.id, np.append(last.tokens, opening.dtype.type(eos)))
    return parts
