"""Reads what older releases stored in runs and models as today's. No other module knows what those lack."""

import re
from pathlib import Path
from typing import Any

# What a checkpoint's identity was before it had these keys. None is unknown. They must not follow today's defaults.
_MISSING_IDENTITY: dict[str, Any] = {
    "config": None,
    "quantize": "none",
    "text_only": False,
    "windows": [],
    "scores_names": True,
}
KEPT_WAYS = ("text_only", "scores_names")  # In these, a resumed run goes on as it began.
_ADDED_FIM_TOKENS = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")
_NO_ID = -1


def upgraded_identity(identity: dict[str, Any]) -> dict[str, Any]:
    return _MISSING_IDENTITY | identity


def comparable_identity(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Return `before`, with the values of `now` for KEPT_WAYS and for what an older release did not store.

    Both are identities, the facts that must agree to resume a run: `before` the checkpoint's, and `now` this command's.
    """
    identity = before | {name: now[name] for name in KEPT_WAYS}
    has_local_weights = not before.get("revision") and not now["revision"]
    if has_local_weights and not before.get("base"):  # "base" is a digest of those weights.
        identity["base"] = now["base"]
    lacks_config = before["config"] is None
    if lacks_config and Path(str(before.get("model"))).name == Path(now["model"]).name:
        # A model folder of the same name is taken to have the same config.
        identity["config"] = now["config"]
    return identity


def upgraded_traits(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Fill in what a model's codetune.json lacks from the other files in its folder."""
    values = dict(values)
    card = folder / "README.md"
    if "shards" not in values and card.exists():
        values["shards"] = re.findall("`([0-9a-f]{64})`", card.read_text(errors="replace"))
    if "fim_training" not in values:
        values["fim_training"] = 0 if _has_added_fim_tokens(folder) else None
    return values


def _has_added_fim_tokens(folder: Path) -> bool:
    """Tell whether codetune added the model's FIM tokens, which it does in the order prefix, suffix, middle.

    StarCoder's own have the same names, but the middle before the suffix.
    """
    from codetune.models.tokenizer import load_tokenizer  # Late, so that `--help` need not wait for it.

    if not (folder / "tokenizer.json").exists():
        return False
    ids = load_tokenizer(folder, ignore_code=True).ids
    prefix, suffix, middle = (ids.get(token, _NO_ID) for token in _ADDED_FIM_TOKENS)
    return (suffix, middle) == (prefix + 1, prefix + 2)


def tokenizer_folders(adapter: Path) -> list[Path]:
    """Return where an adapter's tokenizer may be. In an older run it is in final/, and not in final/adapter/."""
    folder = adapter.resolve()
    return [adapter, folder.parent] if folder.name == "adapter" else [adapter]
