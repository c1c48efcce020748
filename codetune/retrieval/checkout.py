"""Keeps an index of a folder up to date. Files are listed, filtered and redacted as `preprocess` does it."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from codetune.errors import CodetuneError, first_line
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.steps import curate
from codetune.preprocess.recipe import Curation, Splitting
from codetune.retrieval.index import Index, Indexing
from codetune.retrieval.windows import CodeFile
from codetune.sources.authorship.judging import judged
from codetune.sources.checkouts import checkout_of
from codetune.sources.document import Document
from codetune.sources.formats.code_files import read_file
from codetune.sources.languages import code_languages, language_of_path
from codetune.sources.patterns import path_filter
from codetune.sources.settings import SourceSettings
from codetune.sources.walking import LocalFile, printable, walk

log = logging.getLogger(__name__)

_FOR_SNIPPETS = Indexing()
# Looking again and again works on every file system, where notifications miss network disks and run out of watches.
_SHORTEST_PAUSE = 0.5  # Seconds.
_PAUSE_FOR_A_SECOND_OF_LISTING = 10


def list_code(folder: Path, exclude: tuple[str, ...]) -> list[LocalFile]:
    """Return the files of a folder whose names and places say that they are its own code."""
    if not folder.is_dir():
        raise CodetuneError(f"{folder} is not a folder. Name a folder of code.")
    is_wanted = path_filter(SourceSettings(exclude=exclude))
    files = judged(list(walk(folder, None)), folder, SourceSettings())
    return [
        file
        for file in files
        if language_of_path(file.name) in code_languages() and not file.left_out and is_wanted(file.name)
    ]


def read_code(files: list[LocalFile]) -> list[Document]:
    """Return the files that pass the filters, without their secrets. One that cannot be read now is passed over."""
    documents = []
    for file in files:
        with suppress(CodetuneError):
            documents.append(read_file(file, SourceSettings()))
    return curate(documents, Curation(), Splitting(), Exclusions(), held_out=False)


class Checkout:
    def __init__(
        self, folder: Path, exclude: tuple[str, ...] = (), indexing: Indexing = _FOR_SNIPPETS
    ) -> None:
        """`exclude` has patterns of paths to leave out. `indexing` says whether to prepare searches, counts or both."""
        root = checkout_of(folder.resolve()) or folder.resolve()  # Outside git, the folder is its own root.
        self.index = Index.of([], indexing, printable(root.name))
        self._folder = folder
        self._exclude = exclude
        self._listed: dict[str, LocalFile] = {}
        self._pause = _SHORTEST_PAUSE
        self.refresh()

    def refresh(self) -> None:
        """Read the files that changed, and forget those that are gone."""
        started = time.perf_counter()
        listed = list_code(self._folder, self._exclude)
        listing_seconds = time.perf_counter() - started
        self._pause = max(_PAUSE_FOR_A_SECOND_OF_LISTING * listing_seconds, _SHORTEST_PAUSE)
        by_path = {_path_of(file): file for file in listed}
        if by_path == self._listed:
            return
        unchanged = {path for path, file in by_path.items() if self._listed.get(path) == file}
        files = {path: file for path, file in self.index.files.items() if path in unchanged}
        for document in read_code([file for file in listed if _path_of(file) not in unchanged]):
            path = path_in_repository(document)
            files[path] = CodeFile(path, document.text)
        self.index = self.index.updated(files)
        self._listed = by_path

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Refresh the index in a thread while the block runs."""
        has_ended = threading.Event()
        threading.Thread(target=self._follow, args=(has_ended,), daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _follow(self, has_ended: threading.Event) -> None:
        """Refresh after each pause until `has_ended` is set. A run of failures gives one warning."""
        has_warned = False
        while not has_ended.wait(self._pause):
            try:
                self.refresh()
                has_warned = False
            except (OSError, CodetuneError) as error:  # A folder may vanish while git switches branches.
                if not has_warned:
                    log.warning(
                        "%s could not be read (%s). It will be tried again.", self._folder, first_line(error)
                    )
                has_warned = True


def _path_of(file: LocalFile) -> str:
    return file.above + file.name


def path_in_repository(document: Document) -> str:
    """Return a file's path in its repository, as in training. In a nested checkout, that checkout's path opens it."""
    return max(str(document.path), document.location, key=len)
