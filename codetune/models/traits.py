"""codetune.json, in a model's folder: whether the model expects SPy and chat prompts, and what it was trained on."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import read_json, write_text
from codetune.models.upgrade import upgraded_traits

TRAITS = "codetune.json"
FIM_LEARNED_FROM = 100_000_000  # Tokens. A chosen floor: 25,000 taught nothing, and more have not been tried.

_FINGERPRINT = "[0-9a-f]{64}"
_EXAMPLE_PROMPTS = {
    "python": "def main():",
    "typescript": "export function ",
    "javascript": "export function ",
    "go": "func main() {",
    "rust": "fn main() {",
    "java": "public class ",
    "c-sharp": "public class ",
    "c": "int main(",
    "cpp": "int main(",
    "kotlin": "fun main() {",
    "swift": "func ",
    "ruby": "class ",
    "php": "<?php",
}


@dataclass(frozen=True)
class ModelTraits:
    spy: bool = False
    chat: bool = False
    shards: tuple[str, ...] = ()  # Fingerprints, also of earlier runs.
    language: str | None = None  # Of most of its training tokens.
    # If codetune added its FIM tokens, the tokens of gaps that it has trained on.
    fim_training: int | None = None
    learned_removed: bool = False  # An earlier run trained it on documents that have since opted out.

    @property
    def lacks_fim_training(self) -> bool:
        return self.fim_training is not None and self.fim_training < FIM_LEARNED_FROM

    @property
    def example_prompt(self) -> str:
        if self.chat:
            return "Write a function that adds two numbers."
        return _EXAMPLE_PROMPTS.get(self.language or "python", "YOUR CODE")


def read_traits(folder: Path) -> ModelTraits | None:
    """Return a model's traits, or None if codetune did not train it."""
    try:
        values = read_json(folder / TRAITS)
    except (ValueError, TypeError) as error:
        raise CodetuneError(f"{folder / TRAITS} is damaged ({error}). Get it again.") from error
    if not values:
        return None
    values = upgraded_traits(values, folder)
    fim_training = values["fim_training"]
    return ModelTraits(
        spy=bool(values.get("spy")),
        chat=bool(values.get("chat")),
        shards=tuple(re.findall(_FINGERPRINT, str(values.get("shards")))),  # Anything else there is ignored.
        language=str(values["language"]) if values.get("language") else None,
        fim_training=fim_training if isinstance(fim_training, int) else None,
        learned_removed=bool(values.get("learned_removed")),
    )


def write_traits(folder: Path, traits: ModelTraits) -> None:
    write_text(folder / TRAITS, json.dumps(asdict(traits), indent=2) + "\n")
