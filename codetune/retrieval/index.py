"""A repository's files, made ready to be searched for snippets and to have their tokens counted."""

from collections.abc import Callable, Iterable
from pathlib import PureWindowsPath
from typing import NamedTuple, Self

from codetune.arrays import Array
from codetune.retrieval.counts import TokenTable
from codetune.retrieval.edited import edited_files
from codetune.retrieval.search import Segment, search
from codetune.retrieval.windows import CodeFile, Snippet

_MOST_RECENT_FILES = 100
_KEPT_SEARCHES = 64


class Indexing(NamedTuple):
    """What an index is for. Each use costs time and memory of its own."""

    searches: bool = True
    encode: Callable[[list[CodeFile]], list[Array]] | None = None  # For counts.


class _Part:
    """Some files, with their windows for searching and their tokens for counting. What is not wanted stays empty."""

    def __init__(self, files: Iterable[CodeFile], indexing: Indexing) -> None:
        self.files = {file.path: file for file in files}
        listed = list(self.files.values())
        self.segment = Segment(listed if indexing.searches else [])
        ids_by_path = dict(zip(self.files, indexing.encode(listed), strict=True)) if indexing.encode else {}
        self.table = TokenTable(ids_by_path)


class Index:
    """An index never changes, so one thread can use it while another makes the next.

    Files that changed lately lie in a small part of their own, which is quick to build again.
    """

    def __init__(self, name: str | None, files: dict[str, CodeFile], indexing: Indexing, main: _Part) -> None:
        """`files` are the current ones, by path. `main` was built earlier, and may lack some or hold old versions."""
        self.name = name  # The repository's.
        self.files = files
        self._indexing = indexing
        self._main = main
        changed = (file for path, file in files.items() if main.files.get(path) is not file)
        self._recent = _Part(changed, indexing)
        self._outdated = [path for path, file in main.files.items() if files.get(path) is not file]
        self._found: dict[str, list[CodeFile]] = {}

    @classmethod
    def of(cls, files: Iterable[CodeFile], indexing: Indexing, name: str | None = None) -> Self:
        main = _Part(files, indexing)
        return cls(name, main.files, indexing, main)

    def updated(self, files: dict[str, CodeFile]) -> "Index":
        """Return the index of these files. It keeps the main part, unless too many of them are not in that."""
        changed = sum(self._main.files.get(path) is not file for path, file in files.items())
        if changed > min(_MOST_RECENT_FILES, len(files) // 2):
            return Index.of(files.values(), self._indexing, self.name)
        return Index(self.name, files, self._indexing, self._main)

    def edited_files(self, prefix: str, suffix: str, path: str | None) -> list[CodeFile]:
        """Return the saved file that an editor shows, found by `path` or else by its text, and then its copies."""
        found = edited_files(prefix, suffix, self._files_with)
        # The editor's path may start at another root, so only names are compared. If none agrees, the match is false.
        if path and _name_of(path) not in {_name_of(file.path) for file in found}:
            found = []
        if path not in self.files:
            return found
        named = self.files[path]
        copies = [file for file in self.files.values() if file.text == named.text]
        lookalikes = found if named in found else []
        return list(dict.fromkeys([named, *copies, *lookalikes]))

    def search(self, prefix: str, edited: list[CodeFile]) -> list[Snippet]:
        """Return snippets for the cursor after `prefix`, the best first. None is from an edited file."""

        def is_wanted(file: CodeFile) -> bool:
            return self.files.get(file.path) is file and file not in edited

        return search([self._recent.segment, self._main.segment], prefix, is_wanted)

    def tables_without(self, edited: list[CodeFile]) -> list[tuple[TokenTable, Array]]:
        """Return the tables of tokens, each with the mask of its files that are current and not edited."""
        paths = [file.path for file in edited]
        recent = self._recent.table
        main = self._main.table
        return [(recent, recent.mask_of(paths)), (main, main.mask_of([*paths, *self._outdated]))]

    def _files_with(self, line: str) -> list[CodeFile]:
        """Return the files that hold a line. Each keystroke asks for the same few, so the last answers are kept."""
        found = self._found.get(line)
        if found is None:
            found = [file for file in self.files.values() if line in file.text]
            self._found = dict([*self._found.items(), (line, found)][-_KEPT_SEARCHES:])
        return found


def _name_of(path: str) -> str:
    return PureWindowsPath(path).name  # It knows both kinds of slash.
