"""Opens the folders of --previous, and settles which of their settings the new one takes."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NoReturn

from codetune.encode.chat.templates import choose_template
from codetune.errors import CodetuneError, UsageError
from codetune.models.files import find_model
from codetune.models.tokenizer import Tokenizer, load_tokenizer
from codetune.options import ConflictError, IdleError, as_typed, flag
from codetune.preprocess.settings import USUAL, CorpusSettings, PreprocessSettings
from codetune.preprocess.sources.unit import Source
from codetune.preprocess.vocabulary import Vocabulary, find_tokenizer, vocabulary_from
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.manifest import Manifest, Model
from codetune.shards.verify import checked_tokenizer

log = logging.getLogger(__name__)

# A model would learn two ways of writing, or be judged on rows of two lengths.
_FIXED = ("spy", "idioms", "repo_context", "control_tokens", "eos_token", "template_arg", "seq_length")
# The first two would hide what is new. The tokenizer brings the others, or they name what a folder does not hold.
_NOT_TAKEN = (
    "revision limit dataset validation_dataset previous without decontaminate "
    "model tokenizer eos_token idioms template template_arg"
)
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(CorpusSettings)}


@dataclass(frozen=True)
class Previous:
    place: ShardFolder
    manifest: Manifest
    tokenizer: Tokenizer

    def setting(self, name: str) -> Any:
        value = self.manifest.settings.get(name, _DEFAULTS[name])
        return tuple(value) if isinstance(value, list) else value


def open_previous(settings: PreprocessSettings) -> list[Previous]:
    """The newest comes last, and its settings count."""
    folders = {}
    for place in map(ShardFolder, settings.previous):
        if place.folder and place.folder.resolve() == settings.out.resolve():
            raise UsageError(f"--out is {place}, and a folder of --previous stays as it is. Name a new one.")
        manifest = place.manifest()
        tokenizer = checked_tokenizer(local_files(place, manifest, manifest.tokenizer_files), manifest)
        folders[manifest.fingerprint] = Previous(place, manifest, tokenizer)
    ordered = sorted(folders.values(), key=lambda one: (one.tokenizer.size, len(one.manifest.previous)))
    for folder in ordered:
        _refuse_unlike(folder, ordered[-1])
        _check_history(folder, ordered, settings)
    return ordered


def _refuse_unlike(folder: Previous, newest: Previous) -> None:
    differences = {
        "what they hold": folder.manifest.kind != newest.manifest.kind,
        **{
            flag(name): folder.setting(name) != newest.setting(name)
            for name in ("spy", "repo_context", "template")
        },
        "their tokenizers": not newest.tokenizer.extends(folder.tokenizer),
    }
    if what := next((what for what, differs in differences.items() if differs), None):
        raise UsageError(
            f"{folder.place} and {newest.place} differ in {what}. Pass --previous only folders that mix."
        )


def _check_history(folder: Previous, folders: list[Previous], settings: PreprocessSettings) -> None:
    if folder.setting("decontaminate") and not settings.decontaminate:
        raise UsageError(
            f"{folder.place} was made with --decontaminate, and does not hold the benchmarks. Pass that option again."
        )
    if folder.manifest.parent and not settings.without:
        log.warning(
            f"{folder.place} was made by `codetune remove`. What it removed comes back if the source still has it, "
            "unless --without lists it."
        )
    passed = {name for one in folders for name in (one.manifest.fingerprint, one.manifest.parent)}
    if missing := [name for name in folder.manifest.previous if name not in passed]:
        log.warning(
            f"{folder.place} adds to {missing[0]:.12}, which is not among --previous. "
            "Of that folder, only the files that this one read again are known, and not their near copies."
        )


def inheriting(
    settings: PreprocessSettings, newest: Previous, open_sources: Callable[[PreprocessSettings], list[Source]]
) -> tuple[PreprocessSettings, list[Source]]:
    """The settings with the folder's filled in, less those that a flag excludes or that these sources cannot use."""
    for name in filter(settings.is_chosen, _FIXED):
        if (value := getattr(settings, name)) != newest.setting(name):
            _refuse_flag(newest, name, value)
    if settings.fim_rate and newest.setting("spy"):
        _refuse_flag(newest, "fim_rate", settings.fim_rate)
    taken = {name: value for name, value in _offered(newest).items() if not settings.is_chosen(name)}
    if any(map(settings.is_chosen, ("validation_fraction", "validation_size", "validation_dataset"))):
        taken.pop("validation_fraction", None)
    while True:
        try:
            merged = _merged(settings, taken, newest)
            sources = open_sources(merged)
            if (kind := sources[0].kind) != newest.manifest.kind and any(
                one.documents_per_byte for one in sources
            ):
                raise UsageError(
                    f"The source holds {kind}, and {newest.place} {newest.manifest.kind}. Leave out --previous."
                )
            merged = merged.resolved(newest.manifest.kind)
        except (ConflictError, IdleError) as error:
            if not (names := [name for name in taken if flag(name) in error.flags and name not in _FIXED]):
                raise
            log.warning(
                "%s is not taken from %s: %s", flag(names[0]), newest.place, str(error).partition(". ")[0]
            )
            del taken[names[0]]
        else:
            listed = ", ".join(as_typed(name, value) for name, value in taken.items())
            log.info("Taken from %s: its tokenizer%s.", newest.place, listed and f", {listed}")
            return merged, [replace(source, kind=newest.manifest.kind) for source in sources]


def _offered(folder: Previous) -> dict[str, Any]:
    manifest = folder.manifest
    values = {name: folder.setting(name) for name in _DEFAULTS if name not in _NOT_TAKEN.split()}
    if values.pop("validation_size"):  # As many again could be all that is new.
        documents = manifest.documents.kept + manifest.documents.dropped.get("not_sampled", 0)
        values["validation_fraction"] = round(manifest.splits["validation"].documents / max(documents, 1), 6)
    if any(source.split == "validation" for source in manifest.sources):
        values["validation_fraction"] = 0.0
    data_dir = PurePosixPath(str(values["data_dir"]))
    if (
        data_dir.is_absolute() or ".." in data_dir.parts
    ):  # A stranger's folder must not lead out of the source.
        del values["data_dir"]
    return {name: value for name, value in values.items() if value not in (_DEFAULTS[name], USUAL.get(name))}


def _merged(settings: PreprocessSettings, taken: dict[str, Any], newest: Previous) -> PreprocessSettings:
    try:
        return replace(settings, **taken, previous=(), idioms=0)
    except (TypeError, AttributeError, ValueError) as error:
        raise CodetuneError(
            f"The settings in the manifest of {newest.place} are damaged. Get it again."
        ) from error


def inherited_vocabulary(
    given: PreprocessSettings, merged: PreprocessSettings, newest: Previous
) -> tuple[Model, Vocabulary]:
    """The folder's own. --model may name another that has the same tokenizer, such as the run that it trained."""
    manifest, stored, model = newest.manifest, newest.tokenizer, newest.manifest.model
    if given.is_chosen("model") and given.model != model.id:
        files = find_model(given.model)
        model = Model(id=files.id, revision=files.revision)
        own = stored if given.tokenizer else load_tokenizer(files.folder, files.id)
        if not (stored.has_ids_of(own) or own.has_ids_of(stored)):
            _refuse_flag(newest, "model", given.model)
    if given.tokenizer and not stored.extends(
        load_tokenizer(find_tokenizer(given.tokenizer).folder, given.tokenizer)
    ):
        _refuse_flag(newest, "tokenizer", given.tokenizer)
    if given.template and manifest.kind == "conversations":
        asked = choose_template(given.template, None, "")
        is_chatml = asked.name == "chatml" and str(newest.setting("template")).startswith("chatml (")
        if not (is_chatml or str(stored.chat_template).endswith(asked.jinja)):
            _refuse_flag(newest, "template", given.template)
    plain = replace(merged, template=None, template_arg=())
    vocabulary = vocabulary_from(
        Vocabulary(stored, manifest.tokenizer.added_tokens), plain, str(newest.place), manifest.kind
    )
    if vocabulary.tokenizer.size != stored.size:
        _refuse_flag(newest, "fim_rate", merged.fim_rate)
    return model, vocabulary


def _refuse_flag(folder: Previous, name: str, value: object) -> NoReturn:
    raise UsageError(
        f"{as_typed(name, value)} would make the folder unfit to mix with {folder.place}. "
        "Leave it out, or start anew without --previous."
    )
