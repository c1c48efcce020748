"""Finds a model's small files, in a folder, in an earlier run, in a bucket or on the Hub."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from codetune.errors import CodetuneError, first_line
from codetune.files import read_json
from codetune.models.remote import fetch_model
from codetune.models.tokenizer import FILES, OLDER_FILES
from codetune.models.trained_on import DOCUMENTS
from codetune.models.traits import TRAITS
from codetune.models.upgrade import tokenizer_folders
from codetune.models.winner import read_winner
from codetune.network import is_url, limit_hub_waits, redact_url

_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")
_ADAPTER = "adapter_config.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_SMALL_FILES = [
    *FILES,
    "config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "generation_config.json",
    TRAITS,
    DOCUMENTS,
    _ADAPTER,
    *PROCESSOR_FILES,
]
_OLDER_FILES = [*OLDER_FILES, "merges.txt", "added_tokens.json"]


@dataclass(frozen=True)
class ModelFiles:
    id: str  # A Hub id, the absolute path of a folder, or a URL.
    revision: str | None  # The commit, which only a model on the Hub has.
    folder: Path  # Where its small files are on this machine.
    stands_for: dict[str, str] = field(default_factory=dict)  # The texts of a shard folder's added tokens.
    # An adapter's base. `folder` is then the base's too, if the adapter has no tokenizer.
    base: "ModelFiles | None" = None
    adapter: Path | None = None

    @property
    def weights(self) -> Path:
        return self.adapter or self.folder

    @property
    def source(self) -> str:
        """Return the name under which transformers finds it."""
        return str(self.weights) if is_url(self.id) else self.id

    @property
    def config(self) -> dict[str, Any]:
        return read_json((self.base or self).folder / "config.json")

    @property
    def quantization(self) -> str | None:
        """Return the method with which the weights are stored, if any. One that is not named is bitsandbytes."""
        stored = self.config.get("quantization_config") or {}
        return str(stored.get("quant_method") or "bitsandbytes") if stored else None

    @property
    def is_quantized(self) -> bool:
        """Tell whether the weights stay quantised once they are loaded."""
        return self.quantization == "bitsandbytes"

    @property
    def context(self) -> int | None:
        """Return the most positions that the model was made for, if it says."""
        return self._size("max_position_embeddings", "n_positions", "max_seq_len")

    @property
    def width(self) -> int | None:
        """Return the size of its hidden states, if it says."""
        return self._size("hidden_size", "n_embd", "d_model", "n_embed")

    def _size(self, *names: str) -> int | None:
        config = self.config.get("text_config", self.config)
        return next((config[name] for name in names if isinstance(config.get(name), int)), None)

    @property
    def stops(self) -> list[int]:
        """Return the ids at which its own settings end a generation."""
        return stops_in(read_json((self.base or self).folder / "generation_config.json"))


def stops_in(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def looks_like_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def is_shard_folder(name: str) -> bool:
    return all(Path(name, part).expanduser().exists() for part in ("manifest.json", "tokenizer"))


def find_model(name: str, revision: str | None = None, with_weights: bool = True) -> ModelFiles:
    """Return the files of a model folder, a LoRA adapter, the --out of a run or of `tune`, a Hub id or a URL.

    A model at a URL is downloaded, and `with_weights` says whether its weights are too. Of a model on the Hub, only
    the small files are fetched, and an adapter's weights.
    """
    if winner := read_winner(Path(name).expanduser()):  # The folder of `tune` stands for its best model.
        name = str(Path(name, winner.model)) if winner.is_tuned else winner.model
    files = _find(name, revision, with_weights)
    if (files.folder / "config.json").exists():
        return files
    adapter = read_json(files.folder / _ADAPTER)
    if not adapter:
        return files
    return _with_base(name, files, adapter, with_weights)


def _with_base(name: str, files: ModelFiles, adapter: dict[str, Any], with_weights: bool) -> ModelFiles:
    """Return an adapter's files, with the base that its config, `adapter`, names. `folder` is the tokenizer's."""
    if adapter.get("peft_type") != "LORA" or not adapter.get("base_model_name_or_path"):
        raise CodetuneError(
            f"{name} is not a LoRA adapter that names its base. Merge it with peft, and pass that."
        )
    try:
        base = _find(str(adapter["base_model_name_or_path"]), adapter.get("revision"), with_weights)
    except CodetuneError as error:
        raise CodetuneError(f"{error} It is the base that {files.folder / _ADAPTER} names.") from error
    is_on_hub = bool(files.revision)
    weights = _download(name, files.revision, ["adapter_model.*"]) if is_on_hub else files.folder
    with_tokenizer = (
        folder
        for folder in tokenizer_folders(weights)
        if any((folder / file).exists() for file in ("tokenizer.json", *OLDER_FILES))
    )
    return replace(files, folder=next(with_tokenizer, base.folder), base=base, adapter=weights)


def _find(name: str, revision: str | None, with_weights: bool) -> ModelFiles:
    """Return the files at a URL, in a folder or on the Hub, without looking for an adapter's base."""
    if name.startswith("hf://"):  # As `copy` names a model on the Hub.
        name = name.removeprefix("hf://").rstrip("/")
    if is_url(name):
        return ModelFiles(redact_url(name).rstrip("/"), None, fetch_model(name, with_weights))
    if is_shard_folder(name):
        raise CodetuneError(
            f"{name} is a shard folder, and --model takes a Hub id, a model folder or a run. "
            "Shards go to `train --shards`, or lend their tokens to `preprocess --tokenizer`."
        )
    folder = Path(name).expanduser()
    if folder.is_dir():
        folder = _model_in(folder, name)
        return ModelFiles(str(folder.resolve()), None, folder)
    if not looks_like_hub_id(name):
        raise CodetuneError(
            f"There is no model folder at {name}. Pass a folder or a Hub id such as owner/name."
        )
    snapshot = _download(name, revision, _SMALL_FILES)  # The Hub's cache names this folder after the commit.
    if not (snapshot / "tokenizer.json").exists():
        snapshot = _download(name, snapshot.name, _OLDER_FILES)
    return ModelFiles(name, revision=snapshot.name, folder=snapshot)


def _model_in(folder: Path, name: str) -> Path:
    """Return a run's final/, or else the folder itself. Refuse an unfinished run, which the user has called `name`."""
    if (folder / "final").is_dir():
        return folder / "final"
    if saved := list(folder.glob("checkpoint-*")):
        latest = max(saved, key=lambda path: (len(path.name), path))  # A longer number is a later step.
        raise CodetuneError(
            f"The run in {name} has not finished. Carry on with `train --resume`, or name {latest}."
        )
    return folder


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    limit_hub_waits()
    try:
        with utils.disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except errors.GatedRepoError as error:
        raise CodetuneError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CodetuneError(
            f"{name} is neither a folder nor a model on the Hub. Check the name; a private one needs `hf auth login`."
        ) from error
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        raise CodetuneError(
            f"{name} is not a folder and could not be fetched from the Hub ({first_line(error.__cause__ or error)}). "
            "Check the name and the network."
        ) from error
