"""codetune.json, in a model's folder: what the model has learned to read and write."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from codetune.errors import CodetuneError
from codetune.files import read_json, write_text

DIALECT = "codetune.json"


@dataclass(frozen=True)
class Dialect:
    spy: bool = False
    chat: bool = False


def read_dialect(folder: Path) -> Dialect | None:
    """None for a model that codetune did not train."""
    try:
        values = read_json(folder / DIALECT)
    except (ValueError, TypeError) as error:
        raise CodetuneError(f"{folder / DIALECT} is damaged ({error}). Get it again.") from error
    return Dialect(bool(values.get("spy")), bool(values.get("chat"))) if values else None


def write_dialect(folder: Path, dialect: Dialect) -> None:
    write_text(folder / DIALECT, json.dumps(asdict(dialect), indent=2) + "\n")
