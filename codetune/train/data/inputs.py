"""Opens the folders and the model's small files, and refuses what does not belong together. Needs no torch."""

import logging
from dataclasses import dataclass
from pathlib import Path

from codetune.errors import CodetuneError, UsageError
from codetune.models.files import ModelFiles, find_model, looks_like_hub_id
from codetune.models.tokenizer import Tokenizer, load_tokenizer
from codetune.models.traits import ModelTraits, read_traits
from codetune.shards.folder import ShardFolder, local_files
from codetune.shards.manifest import Manifest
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


@dataclass(frozen=True)
class Inputs:
    folders: list[Folder]
    model: ModelFiles
    model_tokenizer: Tokenizer
    tokenizer: Tokenizer  # The longest of the model's and the folders'.

    @property
    def seq_length(self) -> int:
        return max(folder.manifest.seq_length for folder in self.folders)

    @property
    def new_ids(self) -> range:
        """Of the tokens that the model has not met."""
        return range(self.model_tokenizer.size, self.tokenizer.size)


def open_inputs(settings: TrainSettings) -> Inputs:
    folders = _open_folders(settings)
    earlier = earlier_identity(settings)  # A resumed run stays at its commit of a Hub model.
    revision = earlier.get("revision") if earlier.get("model") == settings.model else None
    model = find_model(settings.model, revision) if settings.model else _model_of(folders)
    if not (model.folder / "config.json").exists():
        raise CodetuneError(
            f"{model.id} has no config.json. Pass --model with a whole model, such as a run's final/."
        )
    tokenizer = max((folder.tokenizer for folder in folders), key=lambda tokenizer: tokenizer.size)
    longest = next(folder for folder in folders if folder.tokenizer is tokenizer)
    for folder in folders:
        if not tokenizer.extends(folder.tokenizer):
            raise CodetuneError(
                f"The tokenizers of {folder.place} and {longest.place} do not fit. "
                f"Make the first again with `codetune preprocess --tokenizer {longest.place}`."
            )
    # Random weights know no tokenizer, so from scratch any will do.
    model_tokenizer = tokenizer if settings.from_scratch else load_tokenizer(model.folder, model.id)
    if model_tokenizer.size > tokenizer.size and model_tokenizer.extends(tokenizer):
        tokenizer = model_tokenizer
    elif not tokenizer.extends(model_tokenizer):
        raise CodetuneError(
            f"The tokenizer of {longest.place} does not fit {model.id}: the same ids would mean other text. "
            f"Make the shards again with `codetune preprocess --tokenizer {model.id}`."
        )
    inputs = Inputs(folders, model, model_tokenizer, tokenizer)
    if not inputs.new_ids:
        settings.refuse_idle("where no token is new to the model")
    if model.context and inputs.seq_length > model.context:
        raise CodetuneError(
            f"Rows hold up to {inputs.seq_length:,} tokens, and {model.id} has {model.context:,} positions. "
            f"Make the shards again with `codetune preprocess --seq-length {model.context}`."
        )
    code = [folder.manifest.settings.get("spy") for folder in folders if folder.manifest.kind == "code"]
    if not all(code) and (any(code) or (read_traits(model.folder) or ModelTraits()).spy):
        log.warning(
            "Some code is stored without SPy, beside shards or a model with it. Python would be learned both ways."
        )
    return inputs


def _open_folders(settings: TrainSettings) -> list[Folder]:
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
        settings.refuse_idle("on shards without validation rows")
    if all(folder.manifest.settings.get("packing") == "none" for folder in folders):
        settings.warn_idle("on shards made with --packing none")
    return folders


def _model_of(folders: list[Folder]) -> ModelFiles:
    model = folders[0].manifest.model
    if others := [folder for folder in folders if folder.manifest.model.id != model.id]:
        raise UsageError(
            f"The folders name two models, {model.id} and {others[0].manifest.model.id}. Pass --model."
        )
    if not looks_like_hub_id(model.id) and not Path(model.id).is_dir():
        raise CodetuneError(
            f"{folders[0].place} was made for the model in {model.id}, which is not here. Pass --model."
        )
    return find_model(model.id, model.revision)
