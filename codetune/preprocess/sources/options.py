"""The options that say what to read, and how."""

import codecs
from dataclasses import dataclass
from typing import ClassVar

from codetune.errors import UsageError
from codetune.options import Count, Options, option, refuse_together, required
from codetune.preprocess.languages import folder_name

CHAT_COLUMNS = ("prompt_column", "response_column", "messages_column")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    dataset: tuple[str, ...] = required(
        "Source", "A Hub id, file, folder, glob or URL. Repeat it for several."
    )
    data_dir: str | None = option(None, "Source", "Read only this folder of a Hub dataset or local folder.")
    subset: str | None = option(None, "Source", "The configuration of a Hub dataset.")
    split: str = option("train", "Source", "The split of a Hub dataset, or of a folder that has splits.")
    revision: str | None = option(None, "Source", "A branch, tag or commit of a Hub dataset.")
    text_column: str | None = option(None, "Source", "The column that holds the code. Usually found.")
    include: tuple[str, ...] = option((), "Source", "Read only source or data files that match: '*.py'.")
    exclude: tuple[str, ...] = option((), "Source", "Skip files, and records whose path matches: 'tests/'.")
    language: str | None = option(
        None, "Source", "Keep these languages: python,go. One is assumed where none is known.", joined=True
    )
    encoding: str | None = option(None, "Source", "The encoding of text files, if the guess is wrong.")
    validation_dataset: str | None = option(None, "Validation", "Validate on this source instead.")
    license: tuple[str, ...] = option((), "Curation", "Keep only documents under these licences: MIT.")
    max_document_bytes: Count = option(1_000_000, "Curation", "Drop a larger document.", low=1, high=10**8)
    prompt_column: str | None = option(
        None, "Conversations", "The column of the requests, or a pattern: '{old}\\n{task}'."
    )
    response_column: str | None = option(None, "Conversations", "The column of the answers. Usually found.")
    messages_column: str | None = option(None, "Conversations", "Or the column of whole conversations.")

    IDLE: ClassVar = {
        "without a Hub dataset": "subset revision",
        "without a Hub dataset or a folder": "data_dir",
        "without a Hub dataset or a folder of splits": "split",
        "on parquet and Arrow": "encoding",
        "on source files, which have no columns": "text_column license prompt_column response_column messages_column",
    }

    def _check(self) -> None:
        if not self.dataset or not all(self.dataset):
            raise UsageError("--dataset is empty. Name a Hub dataset, a file or a folder.")
        for column in CHAT_COLUMNS:
            refuse_together(self, "text_column", column)
        for column in ("prompt_column", "response_column"):
            refuse_together(self, "messages_column", column)
        refuse_together(self, "subset", "data_dir")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None

    @property
    def languages(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(folder_name, (self.language or "").split(",")))))
