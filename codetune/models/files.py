"""Finds a model's small files, in a folder, in an earlier run or on the Hub. Weights are not fetched here."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from codetune.errors import CodetuneError, first_line
from codetune.files import read_json
from codetune.models.tokenizer import FILES, OLDER_FILES
from codetune.models.traits import TRAITS
from codetune.network import is_url, limit_hub_waits, redact_url

_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_SMALL_FILES = [
    *FILES,
    "config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "generation_config.json",
    TRAITS,
    *PROCESSOR_FILES,
]
_OLDER_FILES = [*OLDER_FILES, "merges.txt", "added_tokens.json"]


@dataclass(frozen=True)
class ModelFiles:
    id: str  # A Hub id, or the absolute path of a folder.
    revision: str | None
    folder: Path
    stands_for: dict[str, str] = field(default_factory=dict)  # Of a shard folder's added tokens.

    @property
    def context(self) -> int | None:
        """The most positions that the model was made for, if it says."""
        config = read_json(self.folder / "config.json")
        config = config.get("text_config", config)
        names = ("max_position_embeddings", "n_positions", "max_seq_len")
        return next((config[name] for name in names if isinstance(config.get(name), int)), None)

    @property
    def stops(self) -> list[int]:
        """The ids at which its own settings end a generation."""
        own = read_json(self.folder / "generation_config.json").get("eos_token_id")
        return own if isinstance(own, list) else [] if own is None else [own]


def looks_like_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def is_shard_folder(name: str) -> bool:
    return is_url(name) or all(
        Path(name, part).expanduser().exists() for part in ("manifest.json", "tokenizer")
    )


def find_model(name: str, revision: str | None = None) -> ModelFiles:
    """`name` is a model folder, a run's --out folder or a Hub id."""
    if is_shard_folder(name):
        raise CodetuneError(
            f"{redact_url(name)} is {'a URL' if is_url(name) else 'a shard folder'}, and --model takes a Hub id, "
            "a model folder or a run. Shards go to `train --shards`, or lend their tokens to `preprocess --tokenizer`."
        )
    if (folder := Path(name).expanduser()).is_dir():
        if (folder / "final").is_dir():
            folder /= "final"
        elif saved := sorted(folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path)):
            raise CodetuneError(
                f"The run in {name} has not finished. Carry on with `train --resume`, or name {saved[-1]}."
            )
        return ModelFiles(str(folder.resolve()), None, folder)
    if not looks_like_hub_id(name):
        raise CodetuneError(
            f"There is no model folder at {name}. Pass a folder or a Hub id such as owner/name."
        )
    folder = _download(name, revision, _SMALL_FILES)
    if not (folder / "tokenizer.json").exists():
        folder = _download(name, folder.name, _OLDER_FILES)
    return ModelFiles(name, folder.name, folder)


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
