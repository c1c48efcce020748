"""Reads an older folder as today's. No other module knows what the older formats lack."""

from typing import Any

from codetune.options import as_typed

# What each setting was before it existed. These are frozen, so they must not follow today's defaults.
_MISSING_SETTINGS: dict[str, Any] = {
    "hold_out_by": "text",
    "control_tokens": "text",
    "repo_context": False,
    "template_arg": [],
    "hold_out": [],
    "bos_in_each_piece": False,
    "validation_files": 0,
    "where": [],
}
_LATER_COLUMNS = ("also_in", "signature")
_FIRST_VERSION_WITH_CHOICES = 3
# The defaults of those formats that are automatic choices today.
_OLD_DEFAULTS: dict[str, Any] = {
    "fim_rate": 0.0,
    "spy": True,
    "repo_context": False,
    "hold_out_by": "text",
    "seq_length": 1024,
}


def upgraded_fields(version: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest's fields to replace: `settings`, with those added that did not exist yet.

    An old format also gets `choices`, which has a line of explanation for each setting that the user did not choose.
    """
    settings = settings | {name: value for name, value in _MISSING_SETTINGS.items() if name not in settings}
    if version >= _FIRST_VERSION_WITH_CHOICES:
        return {"settings": settings}
    choices = {
        name: f"{as_typed(name, value)} was the default when this folder was made."
        for name, value in _OLD_DEFAULTS.items()
        if settings.get(name) == value
    }
    choices["validation_files"] = "Validation is as it was when this folder was made."
    return {"settings": settings, "choices": choices}


def is_ledger(stored: Any, ledger: Any) -> bool:
    """Tell whether an Arrow schema is the ledger's, perhaps without its later columns, which are then read as null."""
    for name in _LATER_COLUMNS:
        if name not in stored.names:
            ledger = ledger.remove(ledger.get_field_index(name))
    return bool(stored.equals(ledger))
