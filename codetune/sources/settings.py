"""The resolved settings that say what to read, and how."""

from dataclasses import dataclass

from codetune.sources.languages import languages_in

CHAT_COLUMNS = ("prompt_column", "response_column", "messages_column")


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    dataset: tuple[str, ...] = ()
    validation_dataset: str | None = None
    data_dir: str | None = None
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    response_column: str | None = None
    messages_column: str | None = None
    where: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    language: str | None = None
    encoding: str | None = None
    license: tuple[str, ...] = ()
    max_document_bytes: int = 1_000_000
    filters: str = "default"
    keep_generated: bool = False

    @property
    def languages(self) -> tuple[str, ...]:
        return languages_in(self.language)
