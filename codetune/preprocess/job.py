"""Resolves the sources, the tokenizer and the settings, before any document is curated."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from codetune.cores import usable_cores
from codetune.encode.documents import is_folder
from codetune.models.files import find_model
from codetune.network import redact_url
from codetune.preprocess.curation.contamination import passages_of
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.opt_outs import hashed_list
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.idioms import learn_idioms
from codetune.preprocess.languages import canonical, known_languages
from codetune.preprocess.previous.indexing import index_held_out, index_previous
from codetune.preprocess.previous.inheriting import Previous, inherited_vocabulary, inheriting, open_previous
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources.datafile import format_of
from codetune.preprocess.sources.open import open_sources, read_records
from codetune.preprocess.sources.unit import UNIT_BYTES, Source
from codetune.preprocess.vocabulary import Vocabulary, prepare_vocabulary
from codetune.progress import OnProgress
from codetune.shards.manifest import Model, hash_lines

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    settings: PreprocessSettings
    sources: list[Source]
    model: Model
    vocabulary: Vocabulary
    exclusions: Exclusions
    previous: list[Previous]
    held_out_of: list[str]  # The fingerprints of the folders that --decontaminate names.

    def identity(self) -> dict[str, Any]:
        """The manifest's fields that are known before any work. Files that options name count by their content."""
        template = self.vocabulary.template
        avoided = {"passages": self.exclusions.passages, "folders": self.held_out_of}
        by_content = {
            "eos_token": self.vocabulary.tokenizer.config["eos_token"],
            "bos_in_each_piece": self.sources[0].kind == "code" and bool(self.vocabulary.tokenizer.bos),
            "idioms": len(self.vocabulary.idioms),
            "template": template and f"{template.name} ({hash_lines([template.jinja]):.12})",
            "decontaminate": ", ".join(
                f"{len(lines)} {what} ({hash_lines(lines):.12})" for what, lines in avoided.items() if lines
            )
            or None,
        }
        for folder in self.previous[-1:]:  # Its tokenizer holds what they made.
            by_content |= {
                name: folder.manifest.settings.get(name, []) for name in ("template", "template_arg")
            }
        return {
            "kind": self.sources[0].kind,
            "model": self.model,
            "seq_length": self.settings.seq_length,
            "tokenizer": self.vocabulary.info(),
            "settings": self.settings.recorded() | by_content,
            "sources": [source.description for source in self.sources],
            "previous": [folder.manifest.fingerprint for folder in self.previous],
            "without": sorted(self.exclusions.opt_outs),
        }


def worker_count(settings: PreprocessSettings, sources: list[Source]) -> int:
    characters = sum(source.size * source.characters_per_byte for source in sources)
    return settings.workers or min(usable_cores(), 1 + int(characters / UNIT_BYTES))


@dataclass(frozen=True)
class Inputs:
    given: PreprocessSettings
    settings: PreprocessSettings  # With what is inherited, and what depends on the sources.
    sources: list[Source]
    previous: list[Previous]


def open_inputs(given: PreprocessSettings, on_progress: OnProgress, *, checksums: bool) -> Inputs:
    def sources_of(settings: PreprocessSettings) -> list[Source]:
        return open_sources(settings, on_progress, checksums=checksums, out=settings.out)

    if previous := open_previous(given):
        settings, sources = inheriting(given, previous[-1], sources_of)
    else:
        sources = sources_of(given)
        settings = given.resolved(sources[0].kind)
    for language in settings.languages:
        if canonical(language) not in known_languages():
            log.warning("--language %s is not one that codetune knows. Check its spelling.", language)
    return Inputs(given, replace(settings, out=settings.out.absolute()), sources, previous)


def prepare_job(inputs: Inputs, workers: Workers, on_progress: OnProgress) -> Job:
    settings, sources, previous = inputs.settings, inputs.sources, inputs.previous
    if previous:
        model, vocabulary = inherited_vocabulary(inputs.given, settings, previous[-1])
    else:
        model, vocabulary = _vocabulary(settings, sources[0].kind)
    exclusions, held_out_of = _exclusions(inputs, workers, on_progress)
    if settings.idioms:
        log.info("Learning idioms from a sample.")
        idioms = learn_idioms(sources, vocabulary.tokenizer, exclusions, settings)
        if len(idioms) < settings.idioms:
            log.warning("The sample has only %d idioms that save tokens.", len(idioms))
        vocabulary = vocabulary.adding(idioms, special=False)
    return Job(settings, sources, model, vocabulary, exclusions, previous, held_out_of)


def _vocabulary(settings: PreprocessSettings, kind: str) -> tuple[Model, Vocabulary]:
    model = find_model(settings.model)
    if model.context and settings.seq_length > model.context:
        log.warning(
            "--seq-length %d exceeds the %d positions of %s, so only another model can train on this folder.",
            *(settings.seq_length, model.context, settings.model),
        )
    return Model(id=model.id, revision=model.revision), prepare_vocabulary(settings, model, kind)


def _exclusions(inputs: Inputs, workers: Workers, on_progress: OnProgress) -> tuple[Exclusions, list[str]]:
    settings, previous = inputs.settings, [(one.place, one.manifest) for one in inputs.previous]
    opt_outs = hashed_list(settings.without, (name for _, manifest in previous for name in manifest.without))
    folders = [name for name in settings.decontaminate if not format_of(redact_url(name)) and is_folder(name)]
    benchmarks = (name for name in settings.decontaminate if name not in folders)
    passages = {text for name in benchmarks for text in passages_of(read_records(name), name)}
    held_out, held_out_of = index_held_out(folders, workers, on_progress) if folders else (None, [])
    names = [source.description.name for source in inputs.sources if source.description.split == "train"]
    known = index_previous(previous, settings, names, workers, on_progress) if previous else None
    return Exclusions(sorted(passages), held_out, frozenset(opt_outs), known), held_out_of
