"""The options of `codetune preprocess` and `codetune remove`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from codetune.errors import UsageError
from codetune.options import Count, Options, flag, option, refuse_together, required
from codetune.preprocess.languages import PYTHON, canonical
from codetune.preprocess.sources.options import SourceOptions

_THRESHOLDS = (
    "max_line_length max_mean_line_length min_alphanumeric keep_generated min_comment_share max_comment_share"
)
_FOR_CONVERSATIONS = "template template_arg clean_responses train_on_eos too_long"

# These fields default to None, so that one which is set to its usual value where it cannot act is refused too.
USUAL = {
    "validation_fraction": 0.005,
    "max_line_length": 1000,
    "max_mean_line_length": 100.0,
    "min_alphanumeric": 0.25,
}


def _usually(name: str, group: str, help: str, **limits: Any) -> Any:
    return option(None, group, f"{help} By default, {USUAL[name]:g}.", **limits)


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(SourceOptions):
    """All that decides which tokens come of a source."""

    previous: tuple[str, ...] = option(
        (), "Source", "Write only what this shard folder lacks, with its settings. Repeat it for several."
    )
    without: Path | None = option(
        None, "Curation", "A file of opt-outs to leave out, as for `remove --list`."
    )

    limit: Count | None = option(None, "Amount", "Read at most this many documents.", low=1)
    max_tokens: Count | None = option(None, "Amount", "Stop at this many training tokens: 500M, 2B.", low=1)
    sample: float = option(1.0, "Amount", "The share of the training documents to keep.", low=1e-9, high=1)

    validation_fraction: float | None = _usually(
        "validation_fraction", "Validation", "The share to hold out; 0 for none.", low=0, high=1
    )
    validation_size: Count | None = option(None, "Validation", "Hold out this many documents instead.", low=1)
    hold_out_by: Literal["text", "file", "folder", "repo"] = option(
        "text", "Validation", "What is hashed to choose a document's side."
    )

    model: str = option("HuggingFaceTB/SmolLM2-135M", "Tokenizer", "The model to train: a Hub id or folder.")
    tokenizer: str | None = option(None, "Tokenizer", "Use the tokenizer of another model or shard folder.")
    eos_token: str | None = option(None, "Tokenizer", "The token that ends a document, if not the usual one.")
    control_tokens: Literal["text", "keep"] = option(
        "text", "Tokenizer", "Whether a document's <|im_end|> is text, or keeps its id."
    )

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
    dedup: Literal["exact", "near", "none"] = option("exact", "Curation", "Keep only the first of copies.")
    secrets: Literal["redact", "drop", "keep"] = option("redact", "Curation", "Keys, tokens and passwords.")
    decontaminate: tuple[str, ...] = option(
        (), "Curation", "Drop documents that hold this benchmark's tasks, or this shard folder's validation."
    )
    require_syntax: bool | None = option(None, "Curation", "Drop Python that does not parse. On with SPy.")

    spy: bool | None = option(
        None, "Rewriting", "Store Python as SPy, in fewer tokens. On, unless --fim-rate."
    )
    spy_check: bool = option(False, "Rewriting", "Decode every document again, and compare the syntax trees.")
    idioms: int = option(0, "Rewriting", "Learn this many frequent runs as new tokens.", low=0, high=16_384)
    repo_context: bool = option(
        False, "Rewriting", "Let a repository's files see each other, under their paths."
    )
    fim_rate: float = option(0.0, "Rewriting", "The share to store as fill-in-the-middle.", low=0, high=1)
    fim_spm_rate: float = option(0.5, "Rewriting", "The share of those with the suffix first.", low=0, high=1)

    template: str | None = option(
        None,
        "Conversations",
        "A Jinja file, chatml, or 'Q: {prompt} A: {response}'. By default, the tokenizer's.",
    )
    template_arg: tuple[str, ...] = option(
        (), "Conversations", "KEY=VALUE for the template: enable_thinking=false."
    )
    clean_responses: bool = option(False, "Conversations", "Remove prints, asserts and comments from Python.")
    train_on_eos: bool = option(True, "Conversations", "Train the token that ends an answer.")
    too_long: Literal["drop", "truncate"] = option("drop", "Conversations", "For one that exceeds a row.")

    seq_length: int = option(1024, "Packing", "The most tokens in a row.", low=4, high=2**24)
    packing: Literal["best-fit", "concat", "none"] = option(
        "best-fit", "Packing", "How documents share rows."
    )
    shard_size: Count = option(16_000_000, "Packing", "Tokens in a shard.", low=1, high=10**9)

    seed: int = option(0, "Running", "Decides the validation split, the sample and FIM's cuts.")

    IDLE: ClassVar = SourceOptions.IDLE | {
        "with --filters none": _THRESHOLDS,
        "with --no-spy": "spy_check",
        "without --fim-rate": "fim_spm_rate",
        "on a model whose format always has the suffix first": "fim_spm_rate",
        "on conversations": f"{_THRESHOLDS} filters require_syntax spy_check idioms fim_rate repo_context",
        "where nothing is held out by a hash": "hold_out_by",
        "on code, and this source holds no conversations": _FOR_CONVERSATIONS,
        "on other languages, only on Python": "spy_check min_comment_share max_comment_share",
        "with --dry-run, which judges this machine": "cluster",
        "with --dry-run": "overwrite",
    }

    def _check(self) -> None:
        super()._check()
        refuse_together(self, "validation_fraction", "validation_size", "validation_dataset")
        refuse_together(self, "control_tokens", "fim_rate")  # A cut could fall inside a token.
        refuse_together(self, "control_tokens", "repo_context")  # A file could then open another.
        if self.repo_context and (self.packing == "concat" or self.seq_length < 64):
            raise UsageError(
                "--repo-context keeps each piece in one row. Use best-fit rows of 64 tokens or more."
            )
        if self.validation_dataset or self.validation_fraction == 0:
            self.refuse_idle("where nothing is held out by a hash")
        if self.filters == "none":
            self.refuse_idle("with --filters none")
        if self.spy is False:
            self.refuse_idle("with --no-spy")
        if not (self.fim_rate or self.previous):
            self.refuse_idle("without --fim-rate")

    def resolved(self, kind: str) -> Self:
        """Checked against what the source holds, with the defaults that depend on it filled in."""
        if kind == "conversations":
            self.refuse_idle("on conversations")
            if self.spy or self.packing == "concat":
                wrong = "--spy rewrites files of code" if self.spy else "--packing concat cuts documents"
                raise UsageError(f"{wrong}, and this source holds conversations. Leave it out.")
            return dataclasses.replace(self, spy=False)
        self.refuse_idle("on code, and this source holds no conversations")
        is_python = PYTHON in map(canonical, self.languages or [PYTHON])
        if not is_python:
            self.refuse_idle("on other languages, only on Python")
            if asked := [name for name in ("spy", "require_syntax") if getattr(self, name)]:
                raise UsageError(
                    f"{flag(asked[0])} has no effect on {self.language}, only on Python. Leave it out."
                )
        spy = is_python and (not self.fim_rate if self.spy is None else self.spy)
        if self.fim_rate and spy:
            raise UsageError("--fim-rate cuts between characters, which SPy does not allow. Pass --no-spy.")
        if self.fim_rate and (self.packing == "concat" or self.seq_length < 16):
            raise UsageError(
                "--fim-rate keeps each example in one row. Use best-fit rows of 16 tokens or more."
            )
        return dataclasses.replace(self, spy=spy)

    def amount(self, name: str) -> float:
        """The field, or its usual value."""
        given: float | None = getattr(self, name)
        return USUAL[name] if given is None else given

    def without_amounts(self) -> Self:
        return dataclasses.replace(self, limit=None, max_tokens=None, validation_size=None)

    @property
    def held_out_share(self) -> float:
        return 0.0 if self.validation_size or self.validation_dataset else self.amount("validation_fraction")

    def recorded(self) -> dict[str, Any]:
        """As the manifest holds them. What the others name, it records by content in fields of their own."""
        names = [field.name for field in dataclasses.fields(CorpusSettings)]
        values = {
            name: getattr(self, name)
            for name in names
            if name not in ("dataset", "validation_dataset", "model", "tokenizer", "previous", "without")
        }
        values |= {name: self.amount(name) for name in USUAL}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings(CorpusSettings):
    """With where and how the work is done, which never changes a byte."""

    out: Path = required("Source", "The folder to write.")
    workers: int | None = option(None, "Running", "Processes to use. By default, one for each core.", low=1)
    cluster: str | None = option(None, "Running", "Run on the Dask scheduler at this address instead.")
    overwrite: bool = option(False, "Running", "Replace what codetune wrote in --out before.")

    def _check(self) -> None:
        super()._check()
        refuse_together(self, "workers", "cluster")


@dataclass(frozen=True, kw_only=True)
class RemoveSettings(Options):
    """Each name selects documents by itself, and all that are selected go."""

    out: Path = required("Output", "The new folder.")
    overwrite: bool = option(False, "Output", "Replace what codetune wrote in --out before.")
    repo: tuple[str, ...] = option((), "Documents", "A repository or an owner. Repeat it for several.")
    path: tuple[str, ...] = option(
        (),
        "Documents",
        "A file's path in whichever repository, a pattern such as '*.sql', or a folder: tests/.",
    )
    hash: tuple[str, ...] = option((), "Documents", "A content_hash in the ledger.")
    list: Path | None = option(None, "Documents", "A file with one such name on each line, but no patterns.")
    with_copies: bool = option(False, "Documents", "Also remove their copies in other repositories.")

    def _check(self) -> None:
        if not (self.repo or self.path or self.hash or self.list):
            raise UsageError("Name what to remove with --repo, --path, --hash or --list.")
