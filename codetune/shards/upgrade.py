"""Reads a folder of format 1 or 2 as today's. No other module knows what the older formats lack."""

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
}
# The defaults of those formats that are automatic choices today.
_OLD_DEFAULTS: dict[str, Any] = {
    "fim_rate": 0.0,
    "spy": True,
    "repo_context": False,
    "hold_out_by": "text",
    "seq_length": 1024,
}


def upgraded_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `settings` and `choices` of a manifest that was stored in format 1 or 2."""
    settings = _MISSING_SETTINGS | settings
    choices = {
        name: f"{as_typed(name, value)} was the default when this folder was made."
        for name, value in _OLD_DEFAULTS.items()
        if settings.get(name) == value
    }
    choices["validation_files"] = "Validation is as it was when this folder was made."
    return {"settings": settings, "choices": choices}


def older_ledger(schema: Any) -> Any:
    """Return the Arrow schema that the ledger had in formats 1 and 2. A column that it lacks is read as null."""
    for name in ("also_in", "signature"):
        schema = schema.remove(schema.get_field_index(name))
    return schema
