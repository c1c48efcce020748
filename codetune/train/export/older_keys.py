"""What transformers 5 no longer writes, and transformers 4 and Ollama still read. Without it they take defaults."""

import json
from pathlib import Path

from codetune.files import read_json, write_text
from codetune.models.tokenizer import Json, Tokenizer

# The older name of a setting, by architecture.
_RENAMED = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "qwen3_moe": {"num_local_experts": "num_experts"},
}


def add_older_keys(folder: Path, tokenizer: Tokenizer) -> None:
    """Add the keys that older readers need to config.json and tokenizer_config.json."""
    # add_bos_token can only say that a text starts with nothing, or with the one token that bos_token names.
    named_bos = tokenizer.ids.get(tokenizer.config.get("bos_token", ""))
    settings = {"add_bos_token": bool(tokenizer.bos)} if tokenizer.bos in ([], [named_bos]) else {}
    template = {"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}
    for name, content in (
        ("config.json", with_older_keys(read_json(folder / "config.json"))),
        ("tokenizer_config.json", read_json(folder / "tokenizer_config.json") | settings | template),
    ):
        write_text(folder / name, json.dumps(content, indent=2) + "\n")


def with_older_keys(config: Json) -> Json:
    """Return a model's config with the older names of its settings added, also in a nested text_config."""
    kind = config.get("model_type", "")
    config = config | _rope_keys(config.get("rope_parameters") or {}, kind)
    if "text_config" in config:
        config["text_config"] = with_older_keys(config["text_config"])
    names = {"dtype": "torch_dtype"} | _RENAMED.get(kind, {})
    return config | {old: config[new] for new, old in names.items() if config.get(new) is not None}


def _rope_keys(rope: Json, kind: str) -> Json:
    """Translate `rope_parameters` into the top-level keys that transformers 4 reads for the model type `kind`."""
    keys = {}
    # These types have one set of parameters for each kind of attention. The full kind's go to the top level.
    if kind.startswith(("gemma3", "olmo3")) and "full_attention" in rope:
        if kind.startswith("gemma3"):
            keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:  # No RoPE, or an architecture that transformers 4 never had.
        return {}
    plain = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in plain}
    if scaling.get("rope_type", "default") == "default" and "mrope_section" not in scaling:
        return keys | plain
    if kind == "phi3":  # Its config in transformers 4 refuses any other field.
        scaling = {
            "type": rope["rope_type"],
            "short_factor": rope["short_factor"],
            "long_factor": rope["long_factor"],
        }
    return keys | plain | {"rope_scaling": scaling}
