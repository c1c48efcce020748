"""Finds the columns that matter in a file of records, and makes a document of each record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from codetune.errors import CodetuneError
from codetune.preprocess.document import Document
from codetune.preprocess.settings import PreprocessSettings

# The Stack's names, then plain ones. The first that a file has is taken.
_TEXT = ("content", "code", "text", "source_code", "contents", "file_content", "whole_func_string", "source")
_DETAILS = {
    "repo": ("max_stars_repo_name", "repo", "repo_name", "repository", "repository_name"),
    "path": ("max_stars_repo_path", "path", "file_path", "filepath", "file_name", "filename"),
    "licenses": (
        "max_stars_repo_licenses",
        "licenses",
        "license",
        "licences",
        "licence",
        "detected_licenses",
    ),
    "language": ("lang", "language", "programming_language"),
}


@dataclass(frozen=True)
class Columns:
    text: str
    details: dict[str, str]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.text, *self.details.values()]))

    def document(self, record: Mapping[str, Any], location: str) -> Document:
        repo, path, licenses, language = (record.get(self.details.get(name, "\0")) for name in _DETAILS)
        names = licenses if isinstance(licenses, list) else [licenses] if licenses else []
        document = Document(
            location,
            repo=_text(repo),
            path=_text(path),
            licenses=[str(name) for name in names if name] or None,
            language=_text(language),
        )
        text = record.get(self.text)
        if isinstance(text, bytes):
            try:
                document.text = text.decode()
            except UnicodeDecodeError:
                document.dropped = "undecodable"
        elif isinstance(text, str):
            document.text = text
        else:
            document.dropped = "no_text"
        return document


def find_columns(names: Iterable[str], file: str, settings: PreprocessSettings) -> Columns:
    names = list(names)
    by_key = {_key(name): name for name in reversed(names)}
    listed = ", ".join(names[:40]) or "none"
    if settings.text_column:
        text = (
            settings.text_column if settings.text_column in names else by_key.get(_key(settings.text_column))
        )
        if text is None:
            raise CodetuneError(f"{file} has no column {settings.text_column!r}. Its columns are: {listed}.")
    else:
        text = _text_column(by_key, file, listed)
    found = {
        role: next((by_key[key] for key in keys if key in by_key), None) for role, keys in _DETAILS.items()
    }
    return Columns(text, {role: name for role, name in found.items() if name is not None})


def _text_column(by_key: dict[str, str], file: str, listed: str) -> str:
    candidates = [by_key[key] for key in _TEXT[:-1] if key in by_key] or [
        by_key[k] for k in _TEXT if k in by_key
    ]
    if "content" in by_key or len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise CodetuneError(
            f"{file} could hold its code in {' or '.join(candidates)}. Choose with --text-column."
        )
    if "blob_id" in by_key:
        raise CodetuneError(
            f"{file} holds the ids of files (blob_id) but not their text, as the-stack-v2 does. "
            "Use a dataset with the text, such as bigcode/the-stack-dedup."
        )
    raise CodetuneError(
        f"{file} has no column that looks like code; it has: {listed}. Name one with --text-column."
    )


def _key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _text(value: object) -> str | None:
    return None if value is None or value == "" else str(value)
