"""Resolves the sources, the tokenizer and the settings, before any document is curated."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from codetune.cores import usable_cores
from codetune.models.files import ModelFiles, find_model
from codetune.preprocess.curation.contamination import passages_of
from codetune.preprocess.idioms import learn_idioms
from codetune.preprocess.languages import canonical, known_languages
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.sources.open import read_records
from codetune.preprocess.sources.unit import UNIT_BYTES, Source
from codetune.preprocess.vocabulary import Vocabulary, prepare_vocabulary
from codetune.shards.manifest import Model, hash_lines

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    settings: PreprocessSettings
    sources: list[Source]
    model: ModelFiles
    vocabulary: Vocabulary
    passages: list[str]  # Of the benchmarks that --decontaminate names.

    def identity(self) -> dict[str, Any]:
        """The manifest's fields that are known before any work. Files that options name count by their content."""
        template = self.vocabulary.template
        by_content = {
            "eos_token": self.vocabulary.tokenizer.config["eos_token"],
            "bos_in_each_piece": self.sources[0].kind == "code" and bool(self.vocabulary.tokenizer.bos),
            "idioms": len(self.vocabulary.idioms),
            "template": template and f"{template.name} ({hash_lines([template.jinja]):.12})",
            "decontaminate": f"{len(self.passages)} passages ({hash_lines(self.passages):.12})"
            if self.passages
            else None,
        }
        return {
            "kind": self.sources[0].kind,
            "model": Model(id=self.model.id, revision=self.model.revision),
            "seq_length": self.settings.seq_length,
            "tokenizer": self.vocabulary.info(),
            "settings": self.settings.recorded() | by_content,
            "sources": [source.description for source in self.sources],
        }


def worker_count(settings: PreprocessSettings, sources: list[Source]) -> int:
    characters = sum(source.size * source.characters_per_byte for source in sources)
    return settings.workers or min(usable_cores(), 1 + int(characters / UNIT_BYTES))


def prepare_job(settings: PreprocessSettings, sources: list[Source]) -> Job:
    settings = replace(settings.resolved(sources[0].kind), out=settings.out.absolute())
    for language in settings.languages:
        if canonical(language) not in known_languages():
            log.warning("--language %s is not one that codetune knows. Check its spelling.", language)
    model = find_model(settings.model)
    if model.context and settings.seq_length > model.context:
        log.warning(
            "--seq-length %d exceeds the %d positions of %s, so only another model can train on this folder.",
            *(settings.seq_length, model.context, settings.model),
        )
    vocabulary = prepare_vocabulary(settings, model, sources[0].kind)
    passages = {text for name in settings.decontaminate for text in passages_of(read_records(name), name)}
    if settings.idioms:
        log.info("Learning idioms from a sample.")
        idioms = learn_idioms(sources, vocabulary.tokenizer, sorted(passages), settings)
        if len(idioms) < settings.idioms:
            log.warning("The sample has only %d idioms that save tokens.", len(idioms))
        vocabulary = vocabulary.adding(idioms, special=False)
    return Job(settings, sources, model, vocabulary, sorted(passages))
