"""Opens the folders and the model's small files, and refuses what does not belong together. Needs no torch."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from codetune.errors import CodetuneError, UsageError
from codetune.models.files import ModelFiles, find_model, looks_like_hub_id
from codetune.models.tokenizer import RemoteTokenizerError, Tokenizer, load_tokenizer
from codetune.models.trained_on import Names, count_trained_on
from codetune.models.traits import ModelTraits, read_traits
from codetune.options import refuse_unused
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.manifest import Manifest, Removed
from codetune.shards.verify import checked_tokenizer
from codetune.train.checkpoints import earlier_identity
from codetune.train.settings import TrainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Folder:
    label: str  # Its name in metrics and cards; distinct within a run.
    place: ShardFolder
    path: Path  # On this machine. The shards of a remote place get here only when they are needed.
    manifest: Manifest
    tokenizer: Tokenizer

    @property
    def is_remote(self) -> bool:
        return self.place.folder is None


@dataclass(frozen=True)
class Inputs:
    folders: list[Folder]
    model: ModelFiles
    model_tokenizer: Tokenizer
    tokenizer: Tokenizer  # The longest of the model's and the folders'.
    learned_removed: bool  # Whether the model was trained on documents that have since opted out.

    @property
    def seq_length(self) -> int:
        return max(folder.manifest.seq_length for folder in self.folders)

    @property
    def new_ids(self) -> range:
        """Return the ids of the tokens that the model has not met."""
        return range(self.model_tokenizer.size, self.tokenizer.size)

    @property
    def untaught_ids(self) -> list[int]:
        """Return the ids of new tokens, and of the control tokens of any chat template that the model has not learned.

        A folder's template counts as learned if it is the model's own and the model stops at its end token. The second
        test is for base models, such as Qwen's, that ship a template on which they were hardly trained.
        """
        of_model = self.model_tokenizer
        stops = {*self.model_tokenizer.stops, *self.model.stops}
        untaught: set[str] = set()
        for folder in self.folders:
            if folder.manifest.kind != "conversations":
                continue
            template = str(folder.tokenizer.chat_template)
            is_models_own = of_model.chat_template and template.endswith(of_model.chat_template)
            if not is_models_own or folder.tokenizer.stops[0] not in stops:
                untaught.update(of_model.control_pattern.findall(template))
        return [*sorted(of_model.ids[token] for token in untaught), *self.new_ids]


def open_inputs(settings: TrainSettings) -> Inputs:
    """Open the folders and the model, and refuse them unless their tokenizers, lengths and forms of Python agree."""
    folders = _open_folders(settings)
    earlier = earlier_identity(settings)  # A resumed run stays at its commit of a Hub model.
    revision = earlier.get("revision") if earlier.get("model") == settings.model else None
    model = find_model(settings.model, revision) if settings.model else _model_of(folders)
    if not model.config:
        raise CodetuneError(
            f"{model.id} has no config.json. Pass --model with a whole model, such as a run's final/."
        )
    leading = _folder_with_all_tokens(folders)
    # Random weights know no tokenizer, so from scratch any will do.
    model_tokenizer = leading.tokenizer if settings.from_scratch else _tokenizer_of(model, leading)
    _check_tokenizer_fits(leading, model_tokenizer, model.id)
    inputs = Inputs(
        folders,
        model,
        model_tokenizer,
        tokenizer=leading.tokenizer.with_later_tokens_of(model_tokenizer),
        learned_removed=not settings.from_scratch and _learned_removed(model, folders),
    )
    if model.context and inputs.seq_length > model.context:
        raise CodetuneError(
            f"Rows hold up to {inputs.seq_length:,} tokens, and {model.id} has {model.context:,} positions. "
            f"Make the shards again with `codetune preprocess --seq-length {model.context}`."
        )
    _check_spy(folders, model, is_resumed=bool(earlier))
    return inputs


def _folder_with_all_tokens(folders: list[Folder]) -> Folder:
    """Return the folder with the largest vocabulary, and refuse unless its tokenizer extends those of the others."""
    largest = max(folders, key=lambda folder: folder.tokenizer.size)
    for folder in folders:
        if not largest.tokenizer.extends(folder.tokenizer):
            raise CodetuneError(
                f"The tokenizers of {folder.place} and {largest.place} do not fit. "
                f"Make the first again with `codetune preprocess --tokenizer {largest.place}`."
            )
    return largest


def _check_tokenizer_fits(folder: Folder, model_tokenizer: Tokenizer, model_id: str) -> None:
    """Refuse if an id means other text to the folder than to the model. Warn if they only cut text differently."""
    shorter, longer = sorted([folder.tokenizer, model_tokenizer], key=lambda candidate: candidate.size)
    if not longer.has_ids_of(shorter):
        raise CodetuneError(
            f"The tokenizer of {folder.place} does not fit {model_id}: the same ids would mean other text. "
            f"Make the shards again with `codetune preprocess --tokenizer {model_id}`."
        )
    if folder.tokenizer.rules != model_tokenizer.rules:
        log.warning(
            f"The tokenizer of {model_id} has the ids of {folder.place}'s, but cuts text by other rules, as it may "
            "once transformers has saved it again. The trained model gets the shards' tokenizer."
        )


def _check_spy(folders: list[Folder], model: ModelFiles, is_resumed: bool) -> None:
    """Warn if a folder has plain Python while the model or a folder uses SPy, a form of Python in fewer tokens.

    A new run is refused instead, if plain Python was an automatic choice of preprocessing and not the user's.
    """
    has_spy = (
        any(folder.manifest.holds_spy for folder in folders)
        or (read_traits(model.folder) or ModelTraits()).spy
    )
    plain = [folder for folder in folders if has_spy and folder.manifest.holds_plain_python]
    for folder in plain:
        if "spy" in folder.manifest.choices and not is_resumed:
            raise CodetuneError(
                f"{folder.place} holds Python without SPy, beside shards or a model with it, so Python would be "
                "learned both ways. Make it again with `codetune preprocess --spy`, or --no-spy if you want that."
            )
    if plain:
        log.warning(
            "Some Python was stored with --no-spy, beside shards or a model with SPy. Both will be learned."
        )


def _learned_removed(model: ModelFiles, folders: list[Folder]) -> bool:
    """Tell whether the model learned from documents that the folders have had removed, and say so if it did."""
    traits = read_traits(model.folder)
    if not traits:
        return False
    removed = Removed().joined(*(folder.manifest.removed for folder in folders))
    documents: list[Names] = [(int(name, 16),) for name in removed.documents]
    has_learned = (
        traits.learned_removed
        or not set(traits.shards).isdisjoint(removed.folders)
        or count_trained_on(model.folder, documents) > 0
    )
    if has_learned:
        log.warning(
            f"{model.id} learned from documents that have since been removed or have opted out. The new model will "
            "still hold them, and its card will say so. To honour the removal, start from the base model."
        )
    return has_learned


def _tokenizer_of(model: ModelFiles, folder: Folder) -> Tokenizer:
    """Return the model's tokenizer, read from tokenizer.json without running any code, since only its ids are needed.

    If it exists only as code, the folder's tokenizer stands in, without the tokens that preprocessing added.
    """
    try:
        return load_tokenizer(model.folder, model.id, ignore_code=True)
    except RemoteTokenizerError:
        log.warning(
            "The tokenizer of %s exists only as code, so nothing checks that the shards' fits it.", model.id
        )
    added = folder.manifest.tokenizer.added_tokens
    original = [
        token for token in folder.tokenizer.definition["added_tokens"] if token["content"] not in added
    ]
    return replace(
        folder.tokenizer,
        definition=folder.tokenizer.definition | {"added_tokens": original},
        chat_template=None,
    )


def _open_folders(settings: TrainSettings) -> list[Folder]:
    """Open each --shards, with its manifest and tokenizer, and refuse those that this run cannot use."""
    folders: list[Folder] = []
    for name in settings.shards:
        place = ShardFolder(name)
        manifest = place.manifest()
        path = local_files(place, manifest, manifest.tokenizer_files)
        if not manifest.splits["train"].rows:
            raise CodetuneError(f"{place} has no training rows. Pass another --shards.")
        if any(manifest.fingerprint == folder.manifest.fingerprint for folder in folders):
            raise UsageError(
                f"{place} holds the same shards as an earlier --shards. Use --weight to favour a folder."
            )
        if settings.out.resolve().is_relative_to(path.resolve()):
            raise UsageError(
                f"--out lies in the shard folder {path}, which training leaves as it is. Choose another."
            )
        label = place.label
        if any(folder.label == label for folder in folders):
            label = f"{label}-{len(folders) + 1}"
        folders.append(Folder(label, place, path, manifest, checked_tokenizer(path, manifest)))
    if not any(folder.manifest.splits["validation"].rows for folder in folders):
        refuse_unused(settings, "keep_best", where="on shards without validation rows")
    return folders


def _model_of(folders: list[Folder]) -> ModelFiles:
    """Return the model that the manifests name, for a run without --model."""
    model = folders[0].manifest.model
    if others := [folder for folder in folders if folder.manifest.model.id != model.id]:
        raise UsageError(
            f"The folders name two models, {model.id} and {others[0].manifest.model.id}. Pass --model."
        )
    # A folder is untrusted, so it may not send us to just any URL.
    if not (looks_like_hub_id(model.id) or model.id.startswith("s3://") or Path(model.id).is_dir()):
        raise CodetuneError(
            f"{folders[0].place} was made for the model in {model.id}, which is not here. Pass --model."
        )
    return find_model(model.id, model.revision)
