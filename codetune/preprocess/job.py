"""Resolves the sources, the tokenizer and the settings, before any document is curated."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from codetune.buckets import AnyPath
from codetune.cores import usable_cores
from codetune.errors import CodetuneError, UsageError
from codetune.models.files import ModelFiles, find_model
from codetune.models.fim_formats import fim_format
from codetune.models.traits import read_traits
from codetune.preprocess.ambiguity import Consents
from codetune.preprocess.curation.exclusions import Exclusions
from codetune.preprocess.curation.path_patterns import with_stored
from codetune.preprocess.decontamination import Avoided, read_avoided
from codetune.preprocess.execution.workers import Workers
from codetune.preprocess.idioms import learn_idioms
from codetune.preprocess.opt_out_list import OptOutList, read_opt_outs
from codetune.preprocess.previous.indexing import index_held_out, index_previous
from codetune.preprocess.previous.inheriting import (
    Previous,
    announce_inherited,
    inherited_vocabulary,
    open_previous,
    stored_value,
)
from codetune.preprocess.recipe import Recipe
from codetune.preprocess.resolve import ModelSkills, Resolved, resolve, settled_values
from codetune.preprocess.settings import DEFAULT_MODEL, PreprocessSettings
from codetune.preprocess.vocabulary import Vocabulary, find_tokenizer, read_vocabulary, vocabulary_from
from codetune.progress import OnProgress
from codetune.shards.folder import ShardFolder
from codetune.shards.manifest import Manifest, Model, hash_lines, read_manifest
from codetune.sources.languages import canonical, known_languages
from codetune.sources.open import open_sources
from codetune.sources.unit import UNIT_BYTES, Source
from codetune.spy.grammar import PLACEHOLDERS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    choices: dict[str, str]
    sources: list[Source]
    model: Model
    vocabulary: Vocabulary
    exclusions: Exclusions
    previous: list[Previous]
    avoided: Avoided
    without: OptOutList
    consents: Consents

    def identity(self) -> dict[str, Any]:
        """Return the manifest's fields that are known before any work. A rerun is recognised by them.

        A template or a benchmark is given by a hash of its content, so its file may move but not change.
        """
        template = self.vocabulary.template
        fingerprints = {ShardFolder(name).manifest().fingerprint for name in self.avoided.folders}
        avoided = {"passages": self.exclusions.passages, "folders": sorted(fingerprints)}
        summaries = [
            f"{len(lines)} {what} ({hash_lines(lines):.12})" for what, lines in avoided.items() if lines
        ]
        resolved_settings = {
            "eos_token": self.vocabulary.tokenizer.config["eos_token"],
            "bos_in_each_piece": self.sources[0].kind == "code" and bool(self.vocabulary.tokenizer.bos),
            "idioms": len(self.vocabulary.idioms),
            "template": template and f"{template.name} ({hash_lines([template.jinja]):.12})",
            "decontaminate": ", ".join(summaries) or None,
        }
        if self.previous:  # An update inherits the template, so it repeats how the last folder described it.
            stored = self.previous[-1].manifest.settings
            resolved_settings |= {name: stored.get(name, []) for name in ("template", "template_arg")}
        return {
            "kind": self.sources[0].kind,
            "model": self.model,
            "seq_length": self.recipe.packing.seq_length,
            "tokenizer": self.vocabulary.info(),
            "settings": self.recipe.stored() | resolved_settings,
            "sources": [source.description for source in self.sources],
            "previous": [folder.manifest.fingerprint for folder in self.previous],
            "without": sorted(self.exclusions.opt_outs),
            "without_patterns": self.exclusions.patterns,
        }


def worker_count(settings: PreprocessSettings, sources: list[Source]) -> int:
    characters = sum(source.characters for source in sources)
    return settings.workers or min(usable_cores(), 1 + int(characters / UNIT_BYTES))


def open_inputs(
    settings: PreprocessSettings, on_progress: OnProgress, *, checksums: bool
) -> tuple[list[Source], list[Previous]]:
    """Open --previous, and the sources with its newest folder's settings. `checksums` has their content hashed."""
    previous = open_previous(settings)
    newest = previous[-1] if previous else None
    reading = Recipe.of(settled_values(settings, newest)).source
    local_out = settings.out if isinstance(settings.out, Path) else None
    sources = open_sources(reading, on_progress, checksums=checksums, out=local_out)
    for language in reading.languages:
        if canonical(language) not in known_languages():
            log.warning("--language %s is not one that codetune knows. Check its spelling.", language)
    if newest:
        kind = newest.manifest.kind
        if sources[0].kind != kind and any(source.documents for source in sources):
            raise UsageError(
                f"The source holds {sources[0].kind}, and {newest.place} {kind}. Leave out --previous."
            )
        sources = [replace(source, kind=kind) for source in sources]
        announce_inherited(settings, newest)
    return sources, previous


def prepare_job(
    settings: PreprocessSettings,
    sources: list[Source],
    previous: list[Previous],
    workers: Workers,
    on_progress: OnProgress,
) -> Job:
    """Resolve the settings, prepare the tokenizer, gather what must be left out, and learn any idioms."""
    if previous:
        resolved, model, vocabulary = _resolve_update(settings, sources, previous[-1])
    else:
        resolved, model, vocabulary = _resolve_afresh(settings, sources)
    recipe = resolved.recipe
    avoided = read_avoided(settings.decontaminate, previous)
    without = read_opt_outs(settings.without, sources, [folder.manifest for folder in previous])
    patterns = [pattern for folder in previous for pattern in folder.manifest.without_patterns]
    exclusions = Exclusions(
        passages=sorted(avoided.passages),
        held_out=index_held_out(avoided.folders, workers, on_progress) if avoided.folders else None,
        opt_outs=without.hashes,
        patterns=with_stored(earlier=patterns, patterns=[]),
        known=index_previous(previous, recipe, sources, workers, on_progress) if previous else None,
    )
    consents = Consents(
        control_tokens=settings.control_tokens is not None, unlisted_tools=settings.allow_unlisted_tools
    )
    if recipe.encoding.idioms and not previous:
        log.info("Learning idioms from a sample.")
        idioms = learn_idioms(sources, vocabulary.tokenizer, exclusions, recipe)
        if len(idioms) < recipe.encoding.idioms:
            log.warning("The sample has only %d idioms that save tokens.", len(idioms))
        vocabulary = vocabulary.adding(idioms, special=False)
    return Job(
        recipe,
        resolved.choices,
        sources,
        model,
        vocabulary,
        exclusions,
        previous,
        avoided,
        without,
        consents,
    )


def _resolve_update(
    settings: PreprocessSettings, sources: list[Source], newest: Previous
) -> tuple[Resolved, Model, Vocabulary]:
    """Resolve the settings of an update, which takes its model and tokenizer from the newest previous folder."""
    skills = ModelSkills(
        has_fim_tokens=fim_format(newest.tokenizer) is not None,
        reads_spy=newest.manifest.holds_spy,
        context=None,
    )
    resolved = resolve(settings, sources, skills, newest, existing=None)
    model, vocabulary = inherited_vocabulary(settings, resolved.recipe.encoding, newest)
    return resolved, model, vocabulary


def _resolve_afresh(
    settings: PreprocessSettings, sources: list[Source]
) -> tuple[Resolved, Model, Vocabulary]:
    """Return the settings, model and tokenizer of a run without --previous. A rerun keeps the choices in --out."""
    model_name = settings.model or DEFAULT_MODEL
    model = find_model(model_name, with_weights=False)
    tokenizer_name = settings.tokenizer or model_name
    tokenizer_files = find_tokenizer(tokenizer_name) if settings.tokenizer else model
    vocabulary = read_vocabulary(tokenizer_files, tokenizer_name)

    existing = None if settings.overwrite else _existing_manifest(settings.out)
    if existing and not _is_rerun(existing, model, settings):
        log.info(
            "%s holds shards of another model or other settings, which only --overwrite replaces.",
            settings.out,
        )
        existing = None
    skills = _skills(tokenizer_files, vocabulary, model.context)
    resolved = resolve(settings, sources, skills, previous=None, existing=existing)
    seq_length = resolved.recipe.packing.seq_length
    if model.context and seq_length > model.context:
        log.warning(
            "--seq-length %d exceeds the %d positions of %s, so only another model can train on this folder.",
            seq_length,
            model.context,
            model_name,
        )
    vocabulary = vocabulary_from(vocabulary, resolved.recipe.encoding, tokenizer_name, sources[0].kind)
    return resolved, Model(id=model.id, revision=model.revision), vocabulary


def _skills(files: ModelFiles, vocabulary: Vocabulary, context: int | None) -> ModelSkills:
    """Tell what the model can read. It reads SPy if its folder says so, or failing that, if it has SPy's tokens."""
    traits = read_traits(files.folder)
    has_placeholders = PLACEHOLDERS.keys() <= vocabulary.tokenizer.ids.keys()
    return ModelSkills(
        has_fim_tokens=fim_format(vocabulary.tokenizer) is not None,
        reads_spy=traits.spy if traits else has_placeholders,
        context=context,
    )


def _existing_manifest(out: AnyPath) -> Manifest | None:
    try:
        return read_manifest(out)
    except CodetuneError:  # There is none, or it is damaged, which claiming the folder will tell.
        return None


def _is_rerun(existing: Manifest, model: ModelFiles, settings: PreprocessSettings) -> bool:
    """Tell whether the stored choices were made for this model, and no flag overrules one of them."""
    given = settings.given()
    is_overruled = any(
        given[name] != stored_value(existing, name) for name in given.keys() & existing.choices.keys()
    )
    return Path(existing.model.id).name == Path(model.id).name and not is_overruled
