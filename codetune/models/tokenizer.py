"""A tokenizer as data: loading it without running code, saving it, and telling whether two of them agree."""

import functools
import hashlib
import itertools
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson
import tokenizers

from codetune.buckets import AnyPath
from codetune.errors import CodetuneError, first_line
from codetune.files import read_json, write_text
from codetune.models import compat

Json = dict[str, Any]

FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
OLDER_FILES = ("vocab.json", "tokenizer.model", "spiece.model", "vocab.txt", "tekken.json")
_KEPT_SETTINGS = (
    "bos_token",
    "eos_token",
    "eot_token",
    "eoc_token",
    "eof_token",
    "pad_token",
    "unk_token",
    "add_bos_token",
    "model_max_length",
)
# Control tokens that some tokenizers do not mark special.
_CONTROL = re.compile(
    r"<[|｜].+[|｜]>|<fim[-_]\w+>|<\[fim-\w+\]>|\[(?:PREFIX|SUFFIX|MIDDLE)\]|▁<(?:PRE|SUF|MID|EOT)>"
)
_MATCHES_NOTHING = "(?!)"
_SIZES_OF_MELLUM = range(98_000, 98_305)  # 98,304, of which some may be added tokens.
_TOKEN_DEFAULTS = {
    "single_word": False,
    "lstrip": False,
    "rstrip": False,
    "normalized": False,
    "special": False,
}


@dataclass(frozen=True)
class Tokenizer:
    definition: Json  # tokenizer.json
    config: Json  # The few fields of tokenizer_config.json that matter.
    chat_template: str | None = None

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        vocab = self.definition["model"]["vocab"]
        if isinstance(vocab, list):  # A Unigram model lists its pieces with their scores.
            vocab = {piece: number for number, (piece, _) in enumerate(vocab)}
        return {**vocab, **{token["content"]: token["id"] for token in self.definition["added_tokens"]}}

    @functools.cached_property
    def size(self) -> int:
        return max(self.ids.values()) + 1

    @functools.cached_property
    def rules(self) -> Json:
        """Return the rules that cut a text into tokens, in one form whichever version of `tokenizers` saved them."""
        model = dict(self.definition["model"])
        vocab = model.pop("vocab")
        merges = model.pop("merges", [])
        model.pop("type", None)
        steps = {name: self.definition.get(name) for name in ("normalizer", "pre_tokenizer")}
        return {
            "steps": _without_defaults({**_without_stray_spaces(steps), "model": model}),
            "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
            "scores": [f"{score:.4f}" for _, score in vocab] if isinstance(vocab, list) else [],
        }

    @functools.cached_property
    def control_tokens(self) -> set[str]:
        """Return the added tokens that steer a model: the special ones, the EOS, and any that are spelled like such."""
        added = self.definition["added_tokens"]
        eos = self.config.get("eos_token")
        return {
            token["content"]
            for token in added
            if token["special"] or token["content"] == eos or _CONTROL.fullmatch(token["content"])
        }

    @functools.cached_property
    def control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.control_tokens, key=lambda token: (-len(token), token))
        return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)

    @functools.cached_property
    def bos(self) -> list[int]:
        """Return the ids that open every text. DeepSeek's tokenizers ask for theirs only in the settings."""
        if opening := _opening_ids(self.definition.get("post_processor")):
            return opening
        is_asked = self.config.get("add_bos_token") and self.config.get("bos_token") in self.ids
        return [self.ids[self.config["bos_token"]]] if is_asked else []

    @property
    def sha256(self) -> str:
        canonical = orjson.dumps({"ids": self.ids, **self.rules}, option=orjson.OPT_SORT_KEYS)
        return hashlib.sha256(canonical).hexdigest()

    def extends(self, other: "Tokenizer") -> bool:
        """Tell whether this is `other`, plus perhaps tokens added at the end."""
        return self.rules == other.rules and self.has_ids_of(other)

    def has_ids_of(self, other: "Tokenizer") -> bool:
        """Tell whether each id of `other` means the same text here, though a text may be cut differently."""
        return {text: number for text, number in self.ids.items() if number < other.size} == other.ids

    def with_tokens(self, contents: list[str], *, special: bool) -> "Tokenizer":
        """Make each of `contents` an added token. One that the vocabulary has keeps its id."""
        added = list(self.definition["added_tokens"])
        present = {token["content"] for token in added}
        size = self.size
        for content in dict.fromkeys(contents):
            if content not in present:
                number = self.ids.get(content, size)
                size = max(size, number + 1)
                added.append({"id": number, "content": content, **_TOKEN_DEFAULTS, "special": special})
        return replace(self, definition={**self.definition, "added_tokens": added})

    def with_later_tokens_of(self, other: "Tokenizer") -> "Tokenizer":
        """Return this tokenizer plus the tokens of `other` whose ids lie beyond its own. The lower ids must agree."""
        known = {token["content"]: token for token in other.definition["added_tokens"]}
        later = sorted((number, text) for text, number in other.ids.items() if number >= self.size)
        added = [  # One that `other` has only in its vocabulary becomes a plain added token.
            known.get(text) or {"id": number, "content": text, **_TOKEN_DEFAULTS} for number, text in later
        ]
        return replace(
            self, definition=self.definition | {"added_tokens": self.definition["added_tokens"] + added}
        )

    def without_stray_spaces(self, opening: str = "first") -> "Tokenizer":
        return replace(self, definition=_without_stray_spaces(self.definition, opening))

    @property
    def is_mellums(self) -> bool:
        """Tell whether this is Mellum's tokenizer, which only its size tells from StarCoder's."""
        has_tokens = "<filename>" in self.ids and "<fim_suffix>" in self.ids
        return has_tokens and len(self.definition["model"]["vocab"]) in _SIZES_OF_MELLUM

    @property
    def stops(self) -> list[int]:
        """Return the ids at which generating stops, as far as this tokenizer has them.

        In order, they end an answer, a text, a turn of tool calls, a repository's file, and CodeLlama's middle.
        """
        names = [*map(self.config.get, ("eot_token", "eos_token", "eoc_token", "eof_token")), "▁<EOT>"]
        return [self.ids[name] for name in names if name in self.ids]

    def build(self) -> tokenizers.Tokenizer:
        try:
            return tokenizers.Tokenizer.from_buffer(orjson.dumps(self.definition))
        except Exception as error:  # `tokenizers` raises nothing narrower.
            raise CodetuneError(
                f"The tokenizer is damaged ({first_line(error)}). Get its files again."
            ) from error

    def save(self, folder: AnyPath) -> list[str]:
        """Write files that AutoTokenizer takes as they are, and return their names."""
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        texts = [orjson.dumps(_adding_bos(self)).decode(), json.dumps(config | self.config, indent=2) + "\n"]
        if self.chat_template is not None:
            texts.append(self.chat_template)
        for name, text in zip(FILES, texts, strict=False):
            write_text(folder / name, text)
        return list(FILES[: len(texts)])


def _opening_ids(processor: Json | None) -> list[int]:
    """Return the ids that a post-processor puts before every text."""
    match processor:
        case {"type": "Sequence", "processors": steps}:
            return [number for step in reversed(steps) for number in _opening_ids(step)]
        case {"type": "TemplateProcessing", "single": parts, "special_tokens": tokens}:
            opening = itertools.takewhile(lambda part: "SpecialToken" in part, parts)
            return [number for part in opening for number in tokens[part["SpecialToken"]["id"]]["ids"]]
        case {"cls": [_, number]}:  # BERT's and RoBERTa's processors.
            return [number]
    return []


def _adding_bos(tokenizer: Tokenizer) -> Json:
    """Return the definition, with a post-processor that adds the BOS if only tokenizer_config.json asks for one."""
    processor = tokenizer.definition.get("post_processor")
    if not tokenizer.bos or _opening_ids(processor):
        return tokenizer.definition
    # Runtimes read only tokenizer.json. In its templates, A is the text and B the second text of a pair.
    name = tokenizer.config["bos_token"]
    bos = {"SpecialToken": {"id": name, "type_id": 0}}
    first = {"Sequence": {"id": "A", "type_id": 0}}
    second = {"Sequence": {"id": "B", "type_id": 0}}
    template: Json = {"type": "TemplateProcessing", "single": [bos, first], "pair": [bos, first, bos, second]}
    template["special_tokens"] = {name: {"id": name, "ids": tokenizer.bos, "tokens": [name]}}
    processors = [processor, template] if processor else [template]
    return tokenizer.definition | {"post_processor": {"type": "Sequence", "processors": processors}}


class RemoteTokenizerError(CodetuneError):
    """Its settings name code in the model's repository."""


def load_tokenizer(folder: Path, name: str | None = None, *, ignore_code: bool = False) -> Tokenizer:
    """Read the tokenizer in `folder`. Errors call it `name`.

    Remote code is never run. A tokenizer that names some is refused, unless `ignore_code` allows its tokenizer.json.
    """
    try:
        return _load(folder, name or str(folder), ignore_code)
    except CodetuneError:
        raise
    except Exception as error:  # The files may hold anything, and `tokenizers` raises a bare Exception.
        raise CodetuneError(
            f"The tokenizer of {name or folder} cannot be read ({first_line(error)}). Get its files again."
        ) from error


def _load(folder: Path, name: str, ignore_code: bool) -> Tokenizer:
    """Read a tokenizer's files. With `ignore_code`, a tokenizer.json is used even if the settings name remote code."""
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    definition = _definition(folder, name, config, ignore_code)
    settings = {key: _plain_setting(config[key]) for key in _KEPT_SETTINGS if config.get(key) is not None}
    tokenizer = Tokenizer(definition, settings, _chat_template(folder, config))

    # Some repositories list added tokens only in the settings, and gpt2 names its EOS only in config.json.
    tokens_by_id = config.get("added_tokens_decoder", {})
    for _, token in sorted(tokens_by_id.items(), key=lambda item: int(item[0])):
        if token["content"] not in tokenizer.ids:
            tokenizer = tokenizer.with_tokens([token["content"]], special=token.get("special", False))
    if "eos_token" not in config:
        eos = read_json(folder / "config.json").get("eos_token_id")
        if named := [token["content"] for token in definition["added_tokens"] if token["id"] == eos]:
            tokenizer.config["eos_token"] = named[0]
    # Computing these makes a malformed file fail here, where the error gets its name.
    _ = (tokenizer.size, tokenizer.sha256, tokenizer.stops, tokenizer.bos)
    return tokenizer


def _plain_setting(value: Any) -> Any:
    """Return a setting's value. A token may be stored as an object, of which only the text is kept."""
    return value["content"] if isinstance(value, dict) else value


def _definition(folder: Path, name: str, config: Json, ignore_code: bool) -> Json:
    """Return the folder's tokenizer.json, or one made from older files, without truncation, padding and dropout."""
    if config.get("auto_map") and not (ignore_code and (folder / "tokenizer.json").exists()):
        raise RemoteTokenizerError(
            f"The tokenizer of {name} needs remote code, which codetune does not run. "
            "Copy its tokenizer.json and tokenizer_config.json into a folder, delete auto_map from the second, "
            "and pass that folder as `preprocess --tokenizer`."
        )
    if (folder / "tokenizer.json").exists():
        definition: Json = orjson.loads((folder / "tokenizer.json").read_bytes())
    elif any((folder / file).exists() for file in OLDER_FILES):
        definition = _converted(folder, config)
    else:
        raise CodetuneError(f"{name} has no tokenizer.json. Name a model or a folder that has a tokenizer.")
    definition |= {"truncation": None, "padding": None, "added_tokens": definition.get("added_tokens") or []}
    if definition["model"].get("dropout"):
        definition["model"]["dropout"] = None
    return definition


def _converted(folder: Path, config: Json) -> Json:
    """Return the definition of a tokenizer that has only older files, and add its special tokens to `config`."""
    from transformers import AutoTokenizer  # Imports torch, so only tokenizers with older files pay for it.

    if (tekken := folder / "tekken.json").exists():  # Mistral's own format.
        converted: Any = compat.converted_tekken(str(tekken))
        config["add_bos_token"] = True
    else:
        converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    config.update(converted.special_tokens_map)
    return dict(json.loads(converted.backend_tokenizer.to_str()))


def _chat_template(folder: Path, config: Json) -> str | None:
    """Return the template from the first of its three possible places that has one. Of several, take the default."""
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return None if template is None else str(template)


def _without_stray_spaces(definition: Json, opening: str = "first") -> Json:
    """Return the definition without the space that SentencePiece's rules put after every added token.

    `opening` is "first" to keep the space that they put before a whole text, or "never" to drop that too.
    """

    def with_new_scheme(step: Json | None) -> Json | None:
        if step and step["type"] == "Sequence":
            return {**step, "pretokenizers": [with_new_scheme(part) for part in step["pretokenizers"]]}
        if step and step["type"] == "Metaspace":
            prepends = step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            return _metaspace(opening if prepends else "never", step.get("split", True))
        return step

    # Some tokenizers add the space with two normalizers, in place of a Metaspace step.
    steps = (definition.get("normalizer") or {}).get("normalizers", [])
    if [step["type"] for step in steps] == ["Prepend", "Replace"] and not definition.get("pre_tokenizer"):
        return {**definition, "normalizer": None, "pre_tokenizer": _metaspace(opening, split=False)}
    return {**definition, "pre_tokenizer": with_new_scheme(definition.get("pre_tokenizer"))}


def _metaspace(prepend_scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split}


def _without_defaults(value: Any) -> Any:
    """Return a part of a definition without its empty and default values, which versions spell differently."""
    if isinstance(value, list):
        return [_without_defaults(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "ByteLevel":  # A missing use_regex means true, and offsets do not change ids.
        value = {"use_regex": True, **value, "trim_offsets": None}
    if value.get("type") == "Sequence" and not (value.get("normalizers") or value.get("pretokenizers")):
        return None
    return {key: plain for key, item in value.items() if (plain := _without_defaults(item))}
