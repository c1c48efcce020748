"""Opens what --dataset names. Everything that can be found wrong with a source early is found here."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

from codetune.errors import CodetuneError, UsageError
from codetune.models.files import looks_like_hub_id
from codetune.network import is_url, redact_url
from codetune.progress import OnProgress
from codetune.sources.columns import WHOLE_RECORD
from codetune.sources.datafile import format_of
from codetune.sources.document import Document
from codetune.sources.languages import PYTHON, canonical, language_of_path
from codetune.sources.local import is_local, open_local
from codetune.sources.settings import SourceSettings
from codetune.sources.unit import Sample, Source, Unit
from codetune.units import size_text

log = logging.getLogger(__name__)

_DOCUMENTS_FOR_LANGUAGE = 500
_PYTHON_STATEMENT = re.compile(
    r"^(?:def \w+\(|class \w+[(:]|from [\w.]+ import |import [\w.]+$)", re.MULTILINE
)


def open_sources(
    settings: SourceSettings,
    on_progress: OnProgress,
    *,
    checksums: bool,
    role: str = "train",
    out: Path | None = None,
) -> list[Source]:
    """Open and log every source, and refuse a mix of kinds, such as code and conversations.

    Validation sources come first, so that deduplication keeps their copy of a document. `role` is what --dataset is
    for, "train" or "validation". `out` is the output folder, which is skipped if it lies in a source.
    """
    names = [name for entry in settings.dataset for name in _separated(entry)]
    if not names:
        raise UsageError("--dataset is empty. Name a Hub dataset, a file or a folder.")
    named = [(name, "validation") for name in _separated(settings.validation_dataset or "")]
    named += [(name, role) for name in names]
    sources = []
    on_checksums = on_progress if checksums else None
    for name, its_role in named:
        its_settings = settings if name in names else _validation_settings(name, settings)
        sources.append(_measured(_open(name, its_role, its_settings, on_checksums, out), its_settings))
    kinds = {source.kind: source for source in sources if source.documents}
    if len(kinds) > 1:
        holdings = " and ".join(f"{kinds[kind].description.name} holds {kind}" for kind in sorted(kinds))
        raise CodetuneError(
            f"{holdings}. Make a folder of each, and mix them with `codetune train --shards A --shards B`."
        )
    for (name, _), source in zip(named, sources, strict=True):
        _announce(name, source)
    common_kind = next(iter(kinds), "code")  # A source without documents takes the kind of the others.
    return [replace(source, kind=common_kind) for source in sources]


def _announce(name: str, source: Source) -> None:
    found = source.description
    folder = f", {found.data_dir}" if found.data_dir else ""
    revision = f" at {found.revision:.10}" if found.revision else ""
    size = size_text(source.size)
    log.info("Reading %s%s%s: %s.%s", redact_url(name), folder, revision, size, source.sample.note)


def read_records(name: str, split: str = "all") -> list[dict[str, Any]]:
    """Return every record of a small source, such as a benchmark. An unreadable one is an error."""
    settings = SourceSettings(dataset=(name,), text_column=WHOLE_RECORD, split=split)
    source = _open(name, role="train", settings=settings, on_checksums=None, out=None)
    records = []
    for document in (document for unit in source.units() for document in unit.documents()):
        if document.dropped:
            raise CodetuneError(
                f"{document.location} cannot be read ({document.dropped}). Mend or remove it."
            )
        records.append(orjson.loads(document.text) if source.holds_records else {"content": document.text})
    return records


def _separated(entry: str) -> list[str]:
    """Split a value of --dataset at its commas, unless they are part of a path or a URL."""
    if entry and Path(entry).expanduser().exists():
        return [entry]
    parts = re.split(r",(?=\s*\w+://)" if is_url(entry) else ",", entry)
    return [part.strip() for part in parts if part.strip()]


def _validation_settings(name: str, settings: SourceSettings) -> SourceSettings:
    """Return the settings for a validation source, without the options that choose a part of --dataset."""
    settings = replace(settings, data_dir=None, subset=None, revision=None, split="train")
    return replace(settings, include=(), exclude=()) if format_of(redact_url(name)) else settings


def _open(
    name: str, role: str, settings: SourceSettings, on_checksums: OnProgress | None, out: Path | None
) -> Source:
    """Open a path, a URL or a Hub id for use as `role`. Files are hashed only if `on_checksums` is given."""
    if is_local(name):
        return open_local(name, role, settings, on_checksums, out)
    if is_url(name):
        from codetune.sources.urls import open_url

        return open_url(name, role, settings, on_checksums)
    if format_of(name) or not looks_like_hub_id(name):
        raise CodetuneError(f"There is no file or folder at {name}. Check the path.")
    from codetune.sources.hub import open_hub  # Its libraries take a second to import.

    return open_hub(name, role, settings)


def _measured(source: Source, settings: SourceSettings) -> Source:
    """Return the source with its kind and its `sample` of statistics, both taken from its first readable chunk."""
    chunk = next((chunk for chunk in source.chunks() if chunk.layout), None)
    if not (chunk and chunk.layout):
        return source
    documents = Unit(source.description.name, held_out=False, chunk=chunk).documents()
    size = max(chunk.size, 1)
    lengths = sorted(len(document.text) for document in documents)
    paths = {(document.repo, document.path) for document in documents if document.path}
    sample = Sample(
        note=chunk.layout.note,
        documents_per_byte=len(documents) / size,
        characters_per_byte=sum(lengths) / size,
        long_document=lengths[len(lengths) * 95 // 100] if lengths else 0,
        python_share=_python_share(documents, settings),
        has_paths=2 * len(paths) > len(documents),
    )
    return replace(source, kind=chunk.layout.kind, sample=sample)


def _python_share(documents: list[Document], settings: SourceSettings) -> float:
    """Return the share of the characters that are Python, in documents at even steps."""
    step = len(documents) // _DOCUMENTS_FOR_LANGUAGE + 1
    texts = [document for document in documents[::step] if not document.conversation]
    python = sum(len(document.text) for document in texts if _is_python(document, settings))
    return python / max(sum(len(document.text) for document in texts), 1)


def _is_python(document: Document, settings: SourceSettings) -> bool:
    """Tell whether a document is Python: by its label, else its path, else a sole --language, else its text."""
    language = document.language or language_of_path(document.path or "")
    if not language and len(settings.languages) == 1:
        language = settings.languages[0]
    if language:
        return canonical(language) == PYTHON
    return _PYTHON_STATEMENT.search(document.text) is not None
