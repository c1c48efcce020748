"""Opens the folders of --previous, and settles which of their settings the new one takes."""

import dataclasses
import logging
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NoReturn

from codetune.encode.chat.templates import choose_template
from codetune.errors import CodetuneError, UsageError
from codetune.models.files import find_model
from codetune.models.tokenizer import Tokenizer, load_tokenizer
from codetune.options import as_typed, checked, flag
from codetune.preprocess.recipe import Encoding, Recipe
from codetune.preprocess.settings import PreprocessSettings
from codetune.preprocess.vocabulary import Vocabulary, find_tokenizer, vocabulary_from
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.manifest import Manifest, Model
from codetune.shards.verify import checked_tokenizer
from codetune.sources.settings import CHAT_COLUMNS

log = logging.getLogger(__name__)

# These may not differ from the folder's, or a model would learn two ways of writing, or be judged on two row lengths.
_FIXED = ("spy", "idioms", "repo_context", "control_tokens", "eos_token", "template_arg", "seq_length")
# A group is inherited only if the user sets none of it. Revision and limit are not inherited, because they
# would skip new files. The folder's tokenizer already holds its end token, idioms and template.
_INHERITED_TOGETHER = (
    ("subset", "data_dir"),
    ("text_column", *CHAT_COLUMNS),
    ("validation_fraction", "validation_size", "validation_dataset", "validation_files", "hold_out"),
)
_INHERITED_ALONE = """
    split where include exclude language encoding license max_document_bytes
    filters max_line_length max_mean_line_length min_alphanumeric keep_generated min_comment_share max_comment_share
    dedup secrets require_syntax clean_responses max_tokens sample hold_out_by seed
    control_tokens spy spy_check repo_context fim_rate fim_spm_rate train_on_eos too_long seq_length packing shard_size
""".split()  # noqa: SIM905
_FIELDS = {field.name: field for field in dataclasses.fields(PreprocessSettings)}


@dataclass(frozen=True)
class Previous:
    place: ShardFolder
    manifest: Manifest
    tokenizer: Tokenizer

    def setting(self, name: str) -> Any:
        return stored_value(self.manifest, name)


def stored_value(manifest: Manifest, name: str) -> Any:
    """Return one of a folder's settings. It may be a stranger's, so it is checked as a flag would be."""
    value = manifest.settings.get(name)
    try:
        return int(value or 0) if name == "validation_files" else checked(_FIELDS[name], value)
    except (TypeError, ValueError, UsageError) as error:
        raise CodetuneError(
            f"The setting {name} in the manifest of {manifest.fingerprint:.12} is damaged. Get the folder again."
        ) from error


def open_previous(settings: PreprocessSettings) -> list[Previous]:
    """Open the folders, and sort them so that the newest, whose settings count, comes last."""
    folders = {}
    for place in map(ShardFolder, settings.previous):
        if place.location == ShardFolder(str(settings.out)).location:
            raise UsageError(f"--out is {place}, and a folder of --previous stays as it is. Name a new one.")
        manifest = place.manifest()
        tokenizer = checked_tokenizer(local_files(place, manifest, manifest.tokenizer_files), manifest)
        folders[manifest.fingerprint] = Previous(place, manifest, tokenizer)
    # A folder holds no date. But a later one has all tokens of the earlier ones, and lists those folders as previous.
    ordered = sorted(
        folders.values(), key=lambda folder: (folder.tokenizer.size, len(folder.manifest.previous))
    )
    for folder in ordered:
        _refuse_unlike(folder, ordered[-1])
        _refuse_unknown_exclusions(folder, settings)
    _warn_of_missing_folders(ordered)
    return ordered


def _refuse_unlike(folder: Previous, newest: Previous) -> None:
    if what := _first_difference(folder, newest):
        raise UsageError(
            f"{folder.place} and {newest.place} differ in {what}. Pass --previous only folders that mix."
        )


def _first_difference(folder: Previous, newest: Previous) -> str | None:
    """Return words for what keeps two folders from being trained on together, if anything does."""
    if folder.manifest.kind != newest.manifest.kind:
        return "what they hold"
    for name in ("spy", "repo_context", "template"):
        if folder.setting(name) != newest.setting(name):
            return flag(name)
    return None if newest.tokenizer.extends(folder.tokenizer) else "their tokenizers"


def _refuse_unknown_exclusions(folder: Previous, settings: PreprocessSettings) -> None:
    """Refuse a folder whose opt-outs or benchmarks are not known, since what it kept out would come back."""
    knows_benchmarks = folder.manifest.decontaminated or settings.decontaminate
    if folder.manifest.settings.get("decontaminate") and not knows_benchmarks:
        raise UsageError(
            f"{folder.place} was made with --decontaminate, and does not name the benchmarks. Pass that option again."
        )
    knows_opt_outs = folder.manifest.without or settings.without
    if folder.manifest.parent and not knows_opt_outs:
        raise UsageError(
            f"{folder.place} was made by `codetune remove`, and does not record what was removed. "
            "List that in a file for --without, or it would come back."
        )


def _warn_of_missing_folders(folders: list[Previous]) -> None:
    """Warn of each folder that was itself made with --previous, if one of its earlier folders is not passed now."""
    fingerprints = {folder.manifest.fingerprint for folder in folders}
    # `codetune remove` copies a folder, its parent, without some documents. Passing the copy counts as passing both.
    parents = {folder.manifest.parent for folder in folders}
    for folder in folders:
        missing = [earlier for earlier in folder.manifest.previous if earlier not in fingerprints | parents]
        if missing:
            log.warning(
                f"{folder.place} adds to {missing[0]:.12}, which is not among --previous. Its files are known only "
                f"if they were read again for {folder.place}, and their near copies are not."
            )


def inherited_values(settings: PreprocessSettings, newest: Previous) -> dict[str, Any]:
    """Return the folder's settings that the user has left open. Refuse flags that would not mix with it."""
    given = settings.given()
    for name in _FIXED:
        if name in given and given[name] != newest.setting(name):
            _refuse_flag(newest, name, given[name])
    if settings.fim_rate and newest.setting("spy"):
        _refuse_flag(newest, "fim_rate", settings.fim_rate)
    return _values_left_open(given, newest)


def _values_left_open(given: dict[str, Any], newest: Previous) -> dict[str, Any]:
    """Return the folder's value of each inheritable setting that is not among those that the user has `given`."""
    names: list[str] = []
    for group in _INHERITED_TOGETHER:
        if given.keys().isdisjoint(group):
            names += group
    names += [name for name in _INHERITED_ALONE if name not in given]
    values = {name: newest.setting(name) for name in names}
    if "validation_size" in values:
        values |= _validation_share(newest.manifest)
    data_dir = PurePosixPath(values.get("data_dir") or "")
    # The manifest may be a stranger's, so a --data-dir that points outside the source is not inherited.
    if data_dir.is_absolute() or ".." in data_dir.parts:
        del values["data_dir"]
    return {name: value for name, value in values.items() if value is not None}


def _validation_share(manifest: Manifest) -> dict[str, Any]:
    """Return the settings of validation that an update takes in place of the folder's own.

    A --validation-size becomes the share that it held out, since an update may have no more documents than that size.
    If the folder's validation came from a source of its own, the update holds out nothing by chance.
    """
    if any(source.split == "validation" for source in manifest.sources):
        return {"validation_fraction": 0.0}
    if not manifest.settings.get("validation_size"):
        return {}
    # Validation is drawn from the documents that --sample leaves out, too.
    drawn_from = manifest.documents.kept + manifest.documents.dropped.get("not_sampled", 0)
    share = manifest.splits["validation"].documents / max(drawn_from, 1)
    return {"validation_fraction": round(share, 6), "validation_size": None}


def announce_inherited(settings: PreprocessSettings, newest: Previous) -> None:
    """Log the inherited settings that differ from the defaults, as the flags that would set them."""
    defaults = Recipe.of({}).values()
    inherited = inherited_values(settings, newest)
    values = Recipe.of(inherited).values()
    taken = [
        as_typed(name, values[name])
        for name in inherited
        if name in _FIELDS and values[name] != defaults[name]
    ]
    log.info("Taken from %s: %s.", newest.place, ", ".join(["its tokenizer", *taken]))


def inherited_vocabulary(
    given: PreprocessSettings, encoding: Encoding, newest: Previous
) -> tuple[Model, Vocabulary]:
    """Return the newest folder's model and tokenizer, and refuse flags that would need another tokenizer.

    --model may name another model that has the same tokenizer, such as the run that the folder trained.
    """
    manifest = newest.manifest
    model = _model_for(given, newest)
    if given.tokenizer:
        asked = load_tokenizer(find_tokenizer(given.tokenizer).folder, given.tokenizer)
        if not newest.tokenizer.extends(asked):
            _refuse_flag(newest, "tokenizer", given.tokenizer)
    if given.template and manifest.kind == "conversations" and not _has_template(newest, given.template):
        _refuse_flag(newest, "template", given.template)
    stored = Vocabulary(newest.tokenizer, manifest.tokenizer.added_tokens)
    with_stored_template = replace(encoding, template=None, template_arg=())
    vocabulary = vocabulary_from(stored, with_stored_template, str(newest.place), manifest.kind)
    needs_new_fim_tokens = vocabulary.tokenizer.size != newest.tokenizer.size
    if needs_new_fim_tokens:
        _refuse_flag(newest, "fim_rate", encoding.fim_rate)
    return model, vocabulary


def _model_for(given: PreprocessSettings, newest: Previous) -> Model:
    """Return --model, or else the folder's model. Without --tokenizer, refuse a model whose token ids differ."""
    if not given.model or given.model == newest.manifest.model.id:
        return newest.manifest.model
    files = find_model(given.model, with_weights=False)
    if not given.tokenizer:
        of_model = load_tokenizer(files.folder, files.id)
        if not (newest.tokenizer.has_ids_of(of_model) or of_model.has_ids_of(newest.tokenizer)):
            _refuse_flag(newest, "model", given.model)
    return Model(id=files.id, revision=files.revision)


def _has_template(folder: Previous, name: str) -> bool:
    """Tell whether a folder's conversations were rendered with the template that --template names."""
    asked = choose_template(name, of_tokenizer=None, bos="")
    # A manifest names its template as `name (hash)`.
    if asked.name == "chatml" and str(folder.setting("template")).startswith("chatml ("):
        return True
    # Only the end is compared, because a BOS and the values of --template-arg may have been put before the template.
    return str(folder.tokenizer.chat_template).endswith(asked.jinja)


def _refuse_flag(folder: Previous, name: str, value: object) -> NoReturn:
    raise UsageError(
        f"{as_typed(name, value)} would make the folder unfit to mix with {folder.place}. "
        "Leave it out, or start anew without --previous."
    )
