"""Opens what --dataset names. Everything that can be found wrong with a source early is found here."""

import logging
from dataclasses import replace
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.options import refuse_unused
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources.datafile import format_of
from codetune.preprocess.sources.local import is_local, open_local
from codetune.preprocess.sources.unit import Source
from codetune.progress import OnProgress
from codetune.shards.models import looks_like_hub_id
from codetune.units import size_text

log = logging.getLogger(__name__)


def open_sources(settings: PreprocessSettings, on_progress: OnProgress) -> list[Source]:
    """The validation source comes first, so that its documents are the copies that stay."""
    named = [(name, "train") for name in settings.dataset]
    if settings.validation_dataset:
        named.insert(0, (settings.validation_dataset, "validation"))
    if all(is_local(name) for name, _ in named):
        refuse_unused(settings, "without a Hub dataset", "subset", "split", "revision")
        if not any(Path(name).expanduser().is_dir() for name, _ in named):
            refuse_unused(settings, "without a Hub dataset or a folder", "data_dir")
    sources = [_measured(_open(name, split, settings, on_progress)) for name, split in named]
    if not any(source.holds_records for source in sources):
        refuse_unused(settings, "on source files, which have no columns", "text_column")
    for (name, _), source in zip(named, sources, strict=True):
        found = source.description
        where = "".join(
            [
                f", {found.data_dir}" if found.data_dir else "",
                f" at {found.revision:.10}" if found.revision else "",
            ]
        )
        log.info("Reading %s%s: %s.", name, where, size_text(source.size))
    return sources


def _open(name: str, split: str, settings: PreprocessSettings, on_progress: OnProgress) -> Source:
    if is_local(name):
        return open_local(name, split, settings, on_progress)
    if format_of(name) or not looks_like_hub_id(name):
        raise CodetuneError(f"There is no file or folder at {name}. Check the path.")
    from codetune.preprocess.sources.hub import open_hub  # Its libraries take a second to import.

    return open_hub(name, split, settings)


def _measured(source: Source) -> Source:
    unit = next(source.units(), None)
    if unit is None or not unit.size:
        return source
    documents = unit.documents()
    characters = sum(len(document.text) for document in documents)
    return replace(
        source, documents_per_byte=len(documents) / unit.size, characters_per_byte=characters / unit.size
    )
