"""The options of `codetune preprocess`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from codetune.errors import UsageError
from codetune.options import Count, check_options, option, refuse_together, refuse_unused, required

_THRESHOLDS = ("max_line_length", "max_mean_line_length", "min_alphanumeric")

# The manifest names the sources, model and tokenizer by their content. The others never change a byte.
_NOT_RECORDED = ("dataset", "validation_dataset", "model", "tokenizer", "out", "workers", "overwrite")


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings:
    dataset: tuple[str, ...] = required("Source", "A Hub id, file, folder or glob. Repeat it for several.")
    out: Path = required("Source", "The folder to write.")
    data_dir: str | None = option(None, "Source", "Read only this folder of a Hub dataset or local folder.")
    subset: str | None = option(None, "Source", "The configuration of a Hub dataset.")
    split: str = option("train", "Source", "The split of a Hub dataset.")
    revision: str | None = option(None, "Source", "A branch, tag or commit of a Hub dataset.")
    text_column: str | None = option(None, "Source", "The column that holds the code. Usually found.")
    include: tuple[str, ...] = option((), "Source", "Read only files that match, as in .gitignore: '*.py'.")
    exclude: tuple[str, ...] = option((), "Source", "Skip files that match: 'tests/'.")
    language: str | None = option(None, "Source", "Keep one language, and assume it where none is known.")

    limit: Count | None = option(None, "Amount", "Read at most this many documents.", low=1)
    max_tokens: Count | None = option(None, "Amount", "Stop at this many training tokens: 500M, 2B.", low=1)
    sample: float = option(1.0, "Amount", "The share of the training documents to keep.", low=1e-9, high=1)

    validation_fraction: float = option(
        0.005, "Validation", "The share to hold out; 0 for none.", low=0, high=1
    )
    validation_size: Count | None = option(None, "Validation", "Hold out this many documents instead.", low=1)
    validation_dataset: str | None = option(None, "Validation", "Validate on this source instead.")

    model: str = option("HuggingFaceTB/SmolLM2-135M", "Tokenizer", "The model to train: a Hub id or folder.")
    tokenizer: str | None = option(None, "Tokenizer", "Use the tokenizer of another model or shard folder.")
    eos_token: str | None = option(None, "Tokenizer", "The token that ends a document, if not the usual one.")

    filters: Literal["default", "none"] = option("default", "Curation", "BigCode's quality filters.")
    max_line_length: int = option(1000, "Curation", "Drop a document with a longer line.", low=1)
    max_mean_line_length: float = option(
        100.0, "Curation", "Drop one whose lines are longer on average.", low=1
    )
    min_alphanumeric: float = option(
        0.25, "Curation", "Drop one with less of letters and digits.", low=0, high=1
    )
    max_document_bytes: Count = option(Count(1_000_000), "Curation", "Drop a larger one.", low=1, high=10**8)
    dedup: Literal["exact", "none"] = option("exact", "Curation", "Keep only the first of equal documents.")
    require_syntax: bool | None = option(None, "Curation", "Drop Python that does not parse. On with SPy.")

    spy: bool | None = option(None, "Rewriting", "Store Python as SPy, in fewer tokens. On for code.")
    spy_check: bool = option(False, "Rewriting", "Decode every document again, and compare the syntax trees.")

    seq_length: int = option(1024, "Packing", "The most tokens in a row.", low=4, high=2**24)
    packing: Literal["best-fit", "concat", "none"] = option(
        "best-fit", "Packing", "How documents share rows."
    )
    shard_size: Count = option(Count(16_000_000), "Packing", "Tokens in a shard.", low=1, high=10**9)

    workers: int | None = option(None, "Running", "Processes to use. By default, one for each core.", low=1)
    seed: int = option(0, "Running", "Decides the validation split and the sample.")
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

    def resolved(self) -> "PreprocessSettings":
        """With the defaults that depend on other options filled in."""
        spy = self.spy is not False
        return dataclasses.replace(
            self, spy=spy, require_syntax=spy if self.require_syntax is None else self.require_syntax
        )

    @property
    def held_out_share(self) -> float:
        return 0.0 if self.validation_size or self.validation_dataset else self.validation_fraction

    def recorded(self) -> dict[str, Any]:
        """Those that shape the bytes, as the manifest holds them."""
        values = {name: value for name, value in vars(self).items() if name not in _NOT_RECORDED}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
