"""--repo-context: the map phase stores each file so that it can be read alone, and the pack phase joins them.

A repository's files may lie in any units, so a window reads only its own files, each with its own checksum.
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
from codetune.preprocess.execution.scratch import Scratch
from codetune.sources.document import Document
from codetune.sources.imports import imports_of, in_order

Part = tuple[int, Array]  # A document's id, and its tokens in one piece.

_LEAST_START = 16  # Tokens of a file that are worth starting it with, at the end of a row.


class StoredFile(NamedTuple):
    repo: int
    path: str
    imports: list[str]
    opening: list[int]  # Of each piece.
    header: list[int]  # Of each part.
    gaps: list[int]  # The lengths of its fill-in-the-middle examples, which are never cut.
    tokens: Array


class FileEncoder:
    def __init__(
        self, tokenizer: Tokenizer, encoder: TextEncoder, infiller: Infiller | None, fim: FimOptions
    ) -> None:
        self._headers = Headers(tokenizer, encoder, fim.seq_length)
        # A file follows its header, so it must not get an opening space.
        self.encoder = self._headers.encoder
        # The ids that open a piece, which name its repository.
        self._opening = functools.lru_cache(1024)(lambda repo: self._headers.opening(repo).tolist())
        self._infiller = infiller
        self._fim = fim
        self._bos_length = len(encoder.bos)

    def stored(self, document: Document, ids: Array) -> Array:
        """Return a file's facts, tokens and checksum as bytes, and note on the document what the plan needs."""
        repo = document.repo or (document.source if document.path else None)
        document.repo_key = xxhash.xxh3_64_intdigest(repo.encode()) if repo else document.key
        header = self._headers.of_file(document.path)[0]
        gaps = []
        if self._infiller:
            short, lead = self._headers.of_file(document.path, has_gap=True)
            # Half a row at most, so that a gap has other files before it.
            options = self._fim._replace(seq_length=self._fim.seq_length // 2, as_editors=True)
            if examples := self._infiller.examples(document.text, len(ids), document.key, options, lead):
                end = -1 if self._infiller.ends_with_eos else None
                examples = [example[self._bos_length : end] for example in examples]
                header = short
                gaps = list(map(len, examples))
                ids = np.concatenate(examples)
                document.changes.append("fim")
        path = document.path or ""
        facts = (document.repo_key, path, imports_of(path, document.plain_text), self._opening(repo))
        data = orjson.dumps([*facts, header.tolist(), gaps]) + b"\n" + ids.tobytes()
        document.lengths = (len(ids) + len(header) * max(len(gaps), 1),)
        document.stored_bytes = len(data) + 8
        return np.frombuffer(data + xxhash.xxh3_64_digest(data), np.uint8)


def read_files(scratch: Scratch, places: Array, dtype: np.dtype[np.generic]) -> Iterator[StoredFile]:
    """Yield stored files. `places` has each one's unit, offset and size, in the order of the units."""
    for in_unit in np.split(places, np.flatnonzero(np.diff(places[:, 0])) + 1):
        path = scratch.tokens(int(in_unit[0, 0]))
        with path.open("rb") as file:
            for _, offset, size in in_unit.tolist():
                file.seek(offset)
                data = file.read(size)
                if xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
                    path.unlink(missing_ok=True)
                    raise CodetuneError(f"{path} was damaged. Run the same command again to redo that part.")
                facts, _, tokens = data[:-8].partition(b"\n")
                yield StoredFile(*orjson.loads(facts), tokens=np.frombuffer(tokens, dtype))  # type: ignore[misc]


def joined_files(ids: Array, files: list[StoredFile], seq_length: int, eos: int) -> Iterator[list[Part]]:
    """Yield the pieces of a window, one repository after another."""
    repos = defaultdict(list)
    for number, file in zip(ids.tolist(), files, strict=True):
        repos[file.repo].append((number, file))
    for members in repos.values():
        order = in_order([file.path for _, file in members], [file.imports for _, file in members])
        yield from _pieces([members[index] for index in order], seq_length, eos)


def _pieces(files: list[tuple[int, StoredFile]], seq_length: int, eos: int) -> Iterator[list[Part]]:
    """Yield pieces that fill rows with one repository's files. A piece ends with EOS unless it cuts a file."""
    dtype = files[0][1].tokens.dtype
    opening = files[0][1].opening
    piece: list[Part] = []
    used = len(opening)
    for number, file in files:
        header = np.array(file.header, dtype)
        for rest in np.split(file.tokens, np.cumsum(file.gaps)[:-1]) if file.gaps else [file.tokens]:
            while len(rest):
                room = seq_length - used - len(header)
                if piece and room <= len(rest) and (file.gaps or room < _LEAST_START):
                    yield closed(piece, np.array(opening, dtype), eos)
                    piece = []
                    used = len(opening)
                    continue
                count = len(rest) if len(rest) < room else min(room, len(rest) - 1)
                piece.append((number, np.concatenate([header, rest[:count]])))
                used += len(header) + count
                rest = rest[count:]
                if len(rest):
                    yield closed(piece, np.array(opening, dtype), None)
                    piece = []
                    used = len(opening)
    if piece:
        yield closed(piece, np.array(opening, dtype), eos)


def closed(parts: list[Part], opening: Array, eos: int | None) -> list[Part]:
    """Return a piece's parts with its opening before the first, and any EOS after the last."""
    parts[0] = parts[0][0], np.concatenate([opening, parts[0][1]])
    if eos is not None:
        parts[-1] = parts[-1][0], np.append(parts[-1][1], opening.dtype.type(eos))
    return parts
