"""winner.json, in the folder of `codetune tune`: the model and the way of asking it that scored best."""

from dataclasses import dataclass
from pathlib import Path

import pydantic

from codetune.errors import CodetuneError, first_line
from codetune.files import write_text

WINNER = "winner.json"
ROUNDS = "rounds.json"


@dataclass(frozen=True)
class Winner:
    model: str  # The base model, or the name of a run in the same folder.
    is_tuned: bool
    repo: str | None  # None if it did best without retrieval.
    exclude: tuple[str, ...]
    # The policy that was scored. What is None is left to the server.
    suffix: bool
    retrieval_tokens: int
    prompt_tokens: int | None = None
    min_confidence: float | None = None


def read_winner(folder: Path) -> Winner | None:
    """Return None if `codetune tune` did not write the folder."""
    if not (folder / ROUNDS).is_file():
        return None
    if not (folder / WINNER).is_file():
        raise CodetuneError(f"Tuning in {folder} has not finished. Run the same `codetune tune` again.")
    try:
        return pydantic.TypeAdapter(Winner).validate_json((folder / WINNER).read_bytes())
    except ValueError as error:
        raise CodetuneError(
            f"{folder / WINNER} is damaged ({first_line(error)}). Run `codetune tune` again."
        ) from error


def write_winner(folder: Path, winner: Winner) -> None:
    write_text(folder / WINNER, pydantic.TypeAdapter(Winner).dump_json(winner, indent=2).decode())
