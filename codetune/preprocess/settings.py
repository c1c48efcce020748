"""The options of `codetune preprocess` and `codetune remove`."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from codetune.errors import UsageError
from codetune.options import MOST_USED, Count, Options, Place, option, refuse_together, required
from codetune.preprocess.recipe import Recipe
from codetune.sources.conditions import parse_conditions
from codetune.sources.settings import CHAT_COLUMNS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"

_DEFAULTS = Recipe.of({}).values()


def _inheritable(name: str, group: str, help: str, **limits: Any) -> Any:
    """Declare a setting that is None until it is taken from --previous, or else from the recipe's default."""
    return option(None, group, f"{help} By default, {_DEFAULTS[name]}.", **limits)


@dataclass(frozen=True, kw_only=True)
class PreprocessSettings(Options):
    """What the user may say. resolve.py turns it into a recipe."""

    dataset: tuple[str, ...] = required(
        MOST_USED, "A Hub id, file, folder, glob or URL. Repeat it for several."
    )
    out: Place = required(MOST_USED, "The folder to write, or its URL in a bucket: s3://team/shards.")
    model: str | None = option(
        None, MOST_USED, f"The model to train: a Hub id or folder. By default, {DEFAULT_MODEL}."
    )
    language: tuple[str, ...] = option(
        (), MOST_USED, "Keep these languages: python,go. One is assumed where none is known."
    )
    exclude: tuple[str, ...] = option((), MOST_USED, "Skip files, and records whose path matches: 'tests/'.")
    max_tokens: Count | None = option(None, MOST_USED, "Stop at this many training tokens: 500M, 2B.", low=1)
    seq_length: int | None = _inheritable(
        "seq_length", MOST_USED, "The most tokens in a row.", low=4, high=2**24
    )
    spy: bool | None = option(
        None, MOST_USED, "Store Python as SPy, in fewer tokens. By default, from 500M tokens."
    )
    overwrite: bool = option(False, MOST_USED, "Replace what codetune wrote in --out before.")

    data_dir: str | None = option(None, "Source", "Read only this folder of a Hub dataset or local folder.")
    subset: str | None = option(None, "Source", "The configuration of a Hub dataset.")
    split: str | None = _inheritable("split", "Source", "The split of a dataset that has several.")
    revision: str | None = option(None, "Source", "A branch, tag or commit of a Hub dataset.")
    text_column: str | None = option(None, "Source", "The column that holds the code. Usually found.")
    where: tuple[str, ...] = option(
        (), "Source", "Keep only records with this COLUMN=VALUE. Repeat it for several."
    )
    include: tuple[str, ...] = option(
        (), "Source", "Read only files that match: '*.py'. One that it names is kept, even if it is vendored."
    )
    encoding: str | None = option(
        None, "Source", "The encoding of files that are not Unicode: cp1252, gb18030."
    )
    previous: tuple[str, ...] = option(
        (), "Source", "Write only what this shard folder lacks, with its settings. Repeat it for several."
    )

    limit: Count | None = option(None, "Amount", "Read at most this many documents.", low=1)
    sample: float | None = _inheritable(
        "sample", "Amount", "The share of the training documents to keep.", low=1e-9, high=1
    )

    validation_fraction: float | None = option(
        None,
        "Validation",
        "The share to hold out; 0 for none. By default 0.005, or about ten files of a small corpus.",
        low=0,
        high=1,
    )
    validation_size: Count | None = option(None, "Validation", "Hold out this many documents instead.", low=1)
    validation_dataset: str | None = option(None, "Validation", "Validate on this source instead.")
    hold_out: tuple[str, ...] = option((), "Validation", "Hold out the files that match instead: 'src/new/'.")
    hold_out_by: Literal["text", "file", "folder", "repo"] | None = option(
        None, "Validation", "What is hashed to choose a document's split. By default, its file if it has one."
    )

    tokenizer: str | None = option(None, "Tokenizer", "Use the tokenizer of another model or shard folder.")
    eos_token: str | None = option(None, "Tokenizer", "The token that ends a document, if not the usual one.")
    control_tokens: Literal["text", "keep"] | None = option(
        None,
        "Tokenizer",
        "Whether a document's <|im_end|> is text, or keeps its id. Needed if many have one.",
    )

    filters: Literal["default", "none"] | None = option(
        None, "Curation", "Drop code that is minified, generated or vendored. On by default."
    )
    max_line_length: int | None = _inheritable(
        "max_line_length", "Curation", "Drop a document with a longer line.", low=1
    )
    max_mean_line_length: float | None = _inheritable(
        "max_mean_line_length", "Curation", "Drop one whose lines are longer on average.", low=1
    )
    min_alphanumeric: float | None = _inheritable(
        "min_alphanumeric", "Curation", "Drop one with less of letters and digits.", low=0, high=1
    )
    min_comment_share: float | None = option(
        None, "Curation", "Drop Python with less in comments.", low=0, high=1
    )
    max_comment_share: float | None = option(
        None, "Curation", "Drop Python with more in comments.", low=0, high=1
    )
    keep_generated: bool | None = option(None, "Curation", "Keep files that say that a tool generated them.")
    license: tuple[str, ...] = option((), "Curation", "Keep only documents under these licences: MIT.")
    max_document_bytes: Count | None = _inheritable(
        "max_document_bytes", "Curation", "Drop a larger document.", low=1, high=10**8
    )
    dedup: Literal["exact", "near", "none"] | None = _inheritable(
        "dedup", "Curation", "Keep only the first of copies."
    )
    secrets: Literal["redact", "drop", "keep"] | None = _inheritable(
        "secrets", "Curation", "Keys, tokens, passwords and e-mail addresses."
    )
    without: Path | None = option(
        None, "Curation", "A file of opt-outs to leave out, as for `remove --list`."
    )
    decontaminate: tuple[str, ...] = option(
        (), "Curation", "Drop documents that hold this benchmark's tasks, or this shard folder's validation."
    )
    require_syntax: bool | None = option(None, "Curation", "Drop Python that does not parse. On with SPy.")

    spy_check: bool | None = option(
        None, "Rewriting", "Use SPy, decode every document again, and compare the syntax trees."
    )
    idioms: int | None = option(
        None, "Rewriting", "Learn this many frequent runs as new tokens.", low=0, high=16_384
    )
    repo_context: bool | None = option(
        None, "Rewriting", "Let a repository's files see each other. By default, for a folder of code."
    )
    fim_rate: float | None = option(
        None,
        "Rewriting",
        "The share to store as fill-in-the-middle. By default 0.5, if the model has FIM tokens.",
        low=0,
        high=1,
    )
    fim_spm_rate: float | None = _inheritable(
        "fim_spm_rate", "Rewriting", "The share of those with the suffix first.", low=0, high=1
    )

    prompt_column: str | None = option(
        None, "Conversations", "The column of the requests, or a pattern: '{old}\\n{task}'."
    )
    response_column: str | None = option(None, "Conversations", "The column of the answers. Usually found.")
    messages_column: str | None = option(None, "Conversations", "Or the column of whole conversations.")
    template: str | None = option(
        None,
        "Conversations",
        "A Jinja file, chatml, or 'Q: {prompt} A: {response}'. By default, the tokenizer's.",
    )
    template_arg: tuple[str, ...] = option(
        (), "Conversations", "KEY=VALUE for the template: enable_thinking=false."
    )
    allow_unlisted_tools: bool = option(
        False, "Conversations", "Train tool calls although the template has no place for the list of tools."
    )
    clean_responses: bool | None = option(
        None, "Conversations", "Remove prints, asserts and comments from Python."
    )
    train_on_eos: bool | None = option(
        None, "Conversations", "Train the token that ends an answer. On by default."
    )
    too_long: Literal["drop", "truncate"] | None = _inheritable(
        "too_long", "Conversations", "For one that exceeds a row."
    )

    packing: Literal["best-fit", "concat", "none"] | None = _inheritable(
        "packing", "Packing", "How documents share rows."
    )
    shard_size: Count | None = _inheritable("shard_size", "Packing", "Tokens in a shard.", low=1, high=10**9)

    seed: int | None = _inheritable("seed", "Running", "Decides the split, the sample and FIM's cuts.")
    workers: int | None = option(None, "Running", "Processes to use. By default, one for each core.", low=1)
    cluster: str | None = option(None, "Running", "Run on the Dask scheduler at this address instead.")

    def _check(self) -> None:
        if not self.dataset or not all(self.dataset):
            raise UsageError("--dataset is empty. Name a Hub dataset, a file or a folder.")
        for column in CHAT_COLUMNS:
            refuse_together(self, "text_column", column)
        for column in ("prompt_column", "response_column"):
            refuse_together(self, "messages_column", column)
        refuse_together(self, "subset", "data_dir")
        parse_conditions(self.where)
        refuse_together(self, "validation_fraction", "validation_size", "validation_dataset", "hold_out")
        refuse_together(self, "workers", "cluster")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None

    def given(self) -> dict[str, Any]:
        """Return the settings that are not left to be chosen."""
        return {name: value for name, value in vars(self).items() if value is not None and value != ()}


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
