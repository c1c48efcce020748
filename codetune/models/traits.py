"""codetune.json, in a model's folder: whether the model expects SPy, and chat prompts."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import read_json, write_text

TRAITS = "codetune.json"


@dataclass(frozen=True)
class ModelTraits:
    spy: bool = False
    chat: bool = False


def read_traits(folder: Path) -> ModelTraits | None:
    """None for a model that codetune did not train."""
    try:
        values = read_json(folder / TRAITS)
    except (ValueError, TypeError) as error:
        raise CodetuneError(f"{folder / TRAITS} is damaged ({error}). Get it again.") from error
    return ModelTraits(bool(values.get("spy")), bool(values.get("chat"))) if values else None


def write_traits(folder: Path, traits: ModelTraits) -> None:
    write_text(folder / TRAITS, json.dumps(asdict(traits), indent=2) + "\n")
