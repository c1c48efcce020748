"""The options of `codetune preprocess` and `codetune remove`."""

import codecs
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from codetune.errors import UsageError
from codetune.options import Count, check_options, option, refuse_together, refuse_unused, required
from codetune.preprocess.languages import PYTHON, canonical

_THRESHOLDS = (
    "max_line_length",
    "max_mean_line_length",
    "min_alphanumeric",
    "keep_generated",
    "min_comment_share",
    "max_comment_share",
)
CHAT_COLUMNS = ("prompt_column", "response_column", "messages_column")
_FOR_PYTHON = ("spy_check", "min_comment_share", "max_comment_share")
_FOR_CODE = (*_THRESHOLDS, "filters", "require_syntax", "spy_check", "idioms", "fim_rate")
_FOR_CONVERSATIONS = ("template", "clean_responses", "train_on_eos", "too_long")

# The manifest names the sources, model and tokenizer by their content. The others never change a byte.
_NOT_RECORDED = (
    "dataset",
    "validation_dataset",
    "model",
    "tokenizer",
    "out",
    "workers",
    "cluster",
    "overwrite",
)


# These fields default to None, so that one which is set to its usual value where it cannot act is refused too.
_USUAL = {
    "validation_fraction": 0.005,
    "max_line_length": 1000,
    "max_mean_line_length": 100.0,
    "min_alphanumeric": 0.25,
}

NOWHERE = Path(os.devnull)  # As `out`, where sources are only read.


def _usually(name: str, group: str, help: str, **limits: float) -> Any:
    return option(None, group, f"{help} By default, {_USUAL[name]:g}.", **limits)


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings:
    dataset: tuple[str, ...] = required(
        "Source", "A Hub id, file, folder, glob or URL. Repeat it for several."
    )
    out: Path = required("Source", "The folder to write.")
    data_dir: str | None = option(None, "Source", "Read only this folder of a Hub dataset or local folder.")
    subset: str | None = option(None, "Source", "The configuration of a Hub dataset.")
    split: str = option("train", "Source", "The split of a Hub dataset, or of a folder that has splits.")
    revision: str | None = option(None, "Source", "A branch, tag or commit of a Hub dataset.")
    text_column: str | None = option(None, "Source", "The column that holds the code. Usually found.")
    include: tuple[str, ...] = option((), "Source", "Read only source or data files that match: '*.py'.")
    exclude: tuple[str, ...] = option((), "Source", "Skip files, and records whose path matches: 'tests/'.")
    language: str | None = option(None, "Source", "Keep one language, and assume it where none is known.")
    encoding: str | None = option(None, "Source", "The encoding of text files, if the guess is wrong.")

    limit: Count | None = option(None, "Amount", "Read at most this many documents.", low=1)
    max_tokens: Count | None = option(None, "Amount", "Stop at this many training tokens: 500M, 2B.", low=1)
    sample: float = option(1.0, "Amount", "The share of the training documents to keep.", low=1e-9, high=1)

    validation_fraction: float | None = _usually(
        "validation_fraction", "Validation", "The share to hold out; 0 for none.", low=0, high=1
    )
    validation_size: Count | None = option(None, "Validation", "Hold out this many documents instead.", low=1)
    validation_dataset: str | None = option(None, "Validation", "Validate on this source instead.")

    model: str = option("HuggingFaceTB/SmolLM2-135M", "Tokenizer", "The model to train: a Hub id or folder.")
    tokenizer: str | None = option(None, "Tokenizer", "Use the tokenizer of another model or shard folder.")
    eos_token: str | None = option(None, "Tokenizer", "The token that ends a document, if not the usual one.")

    filters: Literal["default", "none"] = option("default", "Curation", "BigCode's quality filters.")
    max_line_length: int | None = _usually(
        "max_line_length", "Curation", "Drop a document with a longer line.", low=1
    )
    max_mean_line_length: float | None = _usually(
        "max_mean_line_length", "Curation", "Drop one whose lines are longer on average.", low=1
    )
    min_alphanumeric: float | None = _usually(
        "min_alphanumeric", "Curation", "Drop one with less of letters and digits.", low=0, high=1
    )
    min_comment_share: float = option(0.0, "Curation", "Drop Python with less in comments.", low=0, high=1)
    max_comment_share: float = option(1.0, "Curation", "Drop Python with more in comments.", low=0, high=1)
    keep_generated: bool = option(False, "Curation", "Keep files that say that a tool generated them.")
    license: tuple[str, ...] = option((), "Curation", "Keep only documents under these licences: MIT.")
    max_document_bytes: Count = option(1_000_000, "Curation", "Drop a larger document.", low=1, high=10**8)
    dedup: Literal["exact", "near", "none"] = option("exact", "Curation", "Keep only the first of copies.")
    secrets: Literal["redact", "drop", "keep"] = option("redact", "Curation", "Keys, tokens and passwords.")
    decontaminate: tuple[str, ...] = option(
        (), "Curation", "Drop documents that hold this benchmark's tasks."
    )
    require_syntax: bool | None = option(None, "Curation", "Drop Python that does not parse. On with SPy.")

    spy: bool | None = option(None, "Rewriting", "Store Python as SPy, in fewer tokens. On for code.")
    spy_check: bool = option(False, "Rewriting", "Decode every document again, and compare the syntax trees.")
    idioms: int = option(0, "Rewriting", "Learn this many frequent runs as new tokens.", low=0, high=16_384)
    fim_rate: float = option(0.0, "Rewriting", "The share to store as fill-in-the-middle.", low=0, high=1)
    fim_spm_rate: float = option(0.5, "Rewriting", "The share of those with the suffix first.", low=0, high=1)

    prompt_column: str | None = option(None, "Conversations", "The column of the requests. Usually found.")
    response_column: str | None = option(None, "Conversations", "The column of the answers. Usually found.")
    messages_column: str | None = option(None, "Conversations", "Or the column of whole conversations.")
    template: str | None = option(
        None,
        "Conversations",
        "A Jinja file, chatml, or 'Q: {prompt} A: {response}'. By default, the tokenizer's.",
    )
    clean_responses: bool = option(False, "Conversations", "Remove prints, asserts and comments from Python.")
    train_on_eos: bool = option(True, "Conversations", "Train the token that ends an answer.")
    too_long: Literal["drop", "truncate"] = option("drop", "Conversations", "For one that exceeds a row.")

    seq_length: int = option(1024, "Packing", "The most tokens in a row.", low=4, high=2**24)
    packing: Literal["best-fit", "concat", "none"] = option(
        "best-fit", "Packing", "How documents share rows."
    )
    shard_size: Count = option(16_000_000, "Packing", "Tokens in a shard.", low=1, high=10**9)

    workers: int | None = option(None, "Running", "Processes to use. By default, one for each core.", low=1)
    cluster: str | None = option(None, "Running", "Run on the Dask scheduler at this address instead.")
    seed: int = option(0, "Running", "Decides the validation split, the sample and FIM's cuts.")
    overwrite: bool = option(False, "Running", "Replace what codetune wrote in --out before.")

    def __post_init__(self) -> None:
        check_options(self)
        if not self.dataset or not all(self.dataset):
            raise UsageError("--dataset is empty. Name a Hub dataset, a file or a folder.")
        refuse_together(self, "validation_fraction", "validation_size", "validation_dataset")
        if self.filters == "none":
            refuse_unused(self, "with --filters none", *_THRESHOLDS)
        if self.spy is False:
            refuse_unused(self, "with --no-spy", "spy_check")
        if not self.fim_rate:
            refuse_unused(self, "without --fim-rate", "fim_spm_rate")
        for column in CHAT_COLUMNS:
            refuse_together(self, "text_column", column)
        for pair in _EXCLUSIVE:
            refuse_together(self, *pair)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None

    def resolved(self, kind: str) -> "PreprocessSettings":
        """Checked against what the source holds, with the defaults that depend on it filled in."""
        if kind == "conversations":
            refuse_unused(self, "on conversations", *_FOR_CODE)
            if self.spy or self.packing == "concat":
                wrong = "--spy rewrites files of code" if self.spy else "--packing concat cuts documents"
                raise UsageError(f"{wrong}, and this source holds conversations. Leave it out.")
            return dataclasses.replace(self, spy=False)
        refuse_unused(self, "on code, and this source holds no conversations", *_FOR_CONVERSATIONS)
        is_python = canonical(self.language or PYTHON) == PYTHON
        if not is_python:
            asked = [name for name in ("spy", "require_syntax") if getattr(self, name)]
            refuse_unused(self, f"on {self.language}, only on Python", *_FOR_PYTHON, *asked)
        spy = is_python and self.spy is not False
        if self.fim_rate and spy:
            raise UsageError("--fim-rate cuts between characters, which SPy does not allow. Add --no-spy.")
        if self.fim_rate and (self.packing == "concat" or self.seq_length < 16):
            raise UsageError(
                "--fim-rate keeps each example in one row. Use best-fit rows of 16 tokens or more."
            )
        return dataclasses.replace(self, spy=spy)

    def amount(self, name: str) -> float:
        """The field, or its usual value."""
        given: float | None = getattr(self, name)
        return _USUAL[name] if given is None else given

    def without_amounts(self) -> "PreprocessSettings":
        return dataclasses.replace(self, limit=None, max_tokens=None, validation_size=None)

    @property
    def held_out_share(self) -> float:
        return 0.0 if self.validation_size or self.validation_dataset else self.amount("validation_fraction")

    def recorded(self) -> dict[str, Any]:
        """Those that shape the bytes, as the manifest holds them."""
        values = {name: value for name, value in vars(self).items() if name not in _NOT_RECORDED}
        values |= {name: self.amount(name) for name in _USUAL}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


_EXCLUSIVE = [
    ("messages_column", "prompt_column"),
    ("messages_column", "response_column"),
    ("subset", "data_dir"),
    ("workers", "cluster"),
]


@dataclass(frozen=True, kw_only=True)
class RemoveSettings:
    """Each name selects documents by itself, and all that are selected go."""

    out: Path = required("Output", "The new folder.")
    overwrite: bool = option(False, "Output", "Replace what codetune wrote in --out before.")
    repo: tuple[str, ...] = option((), "Documents", "A repository or an owner. Repeat it for several.")
    path: tuple[str, ...] = option((), "Documents", "A file's path in the ledger, in whichever repository.")
    hash: tuple[str, ...] = option((), "Documents", "A content_hash in the ledger.")
    list: Path | None = option(None, "Documents", "A file with one such name on each line.")
    with_copies: bool = option(False, "Documents", "Also remove their copies in other repositories.")

    def __post_init__(self) -> None:
        check_options(self)
        if not (self.repo or self.path or self.hash or self.list):
            raise UsageError("Name what to remove with --repo, --path, --hash or --list.")
