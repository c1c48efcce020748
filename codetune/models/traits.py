"""codetune.json, in a model's folder: whether the model expects SPy and chat prompts, and what it was trained on."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import read_json, write_text

TRAITS = "codetune.json"
_FINGERPRINT = "[0-9a-f]{64}"


@dataclass(frozen=True)
class ModelTraits:
    spy: bool = False
    chat: bool = False
    shards: tuple[str, ...] = ()  # Fingerprints, also of earlier runs.


def read_traits(folder: Path) -> ModelTraits | None:
    """None for a model that codetune did not train."""
    try:
        values = read_json(folder / TRAITS)
    except (ValueError, TypeError) as error:
        raise CodetuneError(f"{folder / TRAITS} is damaged ({error}). Get it again.") from error
    shards = tuple(re.findall(_FINGERPRINT, str(values.get("shards"))))
    return ModelTraits(bool(values.get("spy")), bool(values.get("chat")), shards) if values else None


def trained_shards(folder: Path) -> tuple[str, ...]:
    """An older model has them only in its card."""
    if (traits := read_traits(folder)) and not traits.shards and (folder / "README.md").exists():
        return tuple(re.findall(f"`({_FINGERPRINT})`", (folder / "README.md").read_text(errors="replace")))
    return traits.shards if traits else ()


def write_traits(folder: Path, traits: ModelTraits) -> None:
    write_text(folder / TRAITS, json.dumps(asdict(traits), indent=2) + "\n")
