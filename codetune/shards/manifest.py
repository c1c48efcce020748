"""manifest.json: what a folder holds and where it came from. It may be a stranger's, so reading validates."""

import codecs
import functools
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NoReturn, Self

import pydantic
from pydantic import AfterValidator, Field

from codetune.buckets import AnyPath, RemotePath
from codetune.errors import CodetuneError
from codetune.files import write_text
from codetune.shards.upgrade import upgraded_fields

FORMAT_VERSION: Final = 4
MANIFEST = "manifest.json"
WORK = ".codetune"  # Holds unfinished work. While it is there, files with our names are known to be ours.
SPLITS = ("train", "validation")
MAX_MANIFEST_BYTES = 64 << 20
MOST_PATTERNS = 1000
LONGEST_PATTERN = 200
MOST_REMOVED = 20_000
_LONGEST_QUOTE = 200  # Characters of a damaged manifest's text in a message.

UNKNOWN_LANGUAGE = "not stated"
FOLDERS = (*SPLITS, "documents", "tokenizer")

# Every path that a manifest may list. So none leads outside, and a copy can never bring a stranger's script.
LISTED_PATH = re.compile(
    r"README\.md|(?:train|validation)/[0-9]{5,12}\.arrow|documents/[0-9]{5,12}\.parquet"
    r"|tokenizer/(?:tokenizer\.json|tokenizer_config\.json|chat_template\.jinja)"
)


def _plain_path(path: str) -> str:
    if not LISTED_PATH.fullmatch(path):
        raise ValueError(f"{path!r} is not a path that a shard folder has")
    return path


RelativePath = Annotated[str, AfterValidator(_plain_path)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ShortHash = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Number = Annotated[int, Field(ge=0, lt=2**63)]


class _Record(pydantic.BaseModel, frozen=True, strict=True):
    pass


class Model(_Record, frozen=True):
    id: str
    revision: str | None


class TokenizerInfo(_Record, frozen=True):
    sha256: Sha256
    vocab_size: Annotated[int, Field(gt=0, le=2**32)]
    added_tokens: dict[str, str]  # Each token that codetune added, with the text that it stands for.


class SourceInfo(_Record, frozen=True):
    name: str
    split: Literal["train", "validation"]
    revision: str | None = None
    content_hash: str | None = None
    data_dir: str | None = None
    repository: str | None = None  # This and the commit are those of a git checkout.
    commit: str | None = None
    license: str | None = None
    terms: str | None = None  # The page of a gated dataset, where each recipient accepts its terms.
    encodings: dict[str, str] = {}  # Each file that was not read as UTF-8.

    @property
    def version(self) -> str | None:
        """Return the first that is known of a checkout's commit, a revision and a hash of the content."""
        return self.commit or self.revision or self.content_hash


class Documents(_Record, frozen=True):
    read: Number
    kept: Number
    dropped: dict[str, Number]
    changed: dict[str, Number]


class Shard(_Record, frozen=True):
    path: RelativePath
    rows: Number
    tokens: Number
    bytes: Number
    sha256: Sha256
    content_sha256: Sha256


class Split(_Record, frozen=True):
    documents: Number
    rows: Number
    tokens: Number
    characters: Number
    source_bytes: Number
    shards: list[Shard]


class Savings(_Record, frozen=True):
    """One sample of documents, tokenized as they came and as they are stored."""

    plain_tokens: Number
    stored_tokens: Number

    @property
    def share(self) -> float:
        return 1 - self.stored_tokens / max(self.plain_tokens, 1)


class StoredPattern(_Record, frozen=True):
    """A glob of paths that have opted out. Its leading folders may name who asked, so they are stored as a hash."""

    start: ShortHash | None  # That hash, or None if no plain folder leads.
    rest: Annotated[str, Field(min_length=1, max_length=LONGEST_PATTERN)]


class Removed(_Record, frozen=True):
    """What has opted out of this folder or its forerunners. It shows whether a model has learned from such data."""

    folders: list[Sha256] = []  # The fingerprints of those from which training documents were removed.
    # Names as in a model's codetune_documents.bin. Of many, the lowest are kept.
    documents: list[ShortHash] = []

    @classmethod
    def of_names(cls, names: Iterable[int]) -> Self:
        return cls(documents=[f"{name:016x}" for name in sorted(set(names))[:MOST_REMOVED]])

    def joined(self, *others: "Removed") -> "Removed":
        folders = {fingerprint for part in (self, *others) for fingerprint in part.folders}
        documents = {name for part in (self, *others) for name in part.documents}
        return Removed(folders=sorted(folders), documents=sorted(documents)[:MOST_REMOVED])


class Manifest(_Record, frozen=True):
    format_version: Literal[1, 2, 3, 4]
    kind: Literal["code", "gaps", "conversations"]
    model: Model
    seq_length: Annotated[int, Field(gt=1, lt=2**31)]
    tokenizer: TokenizerInfo
    settings: dict[str, Any]
    sources: list[SourceInfo]
    documents: Documents
    splits: dict[str, Split]
    savings: Savings | None
    files: dict[RelativePath, Sha256]
    fingerprint: Sha256
    parent: Sha256 | None
    choices: dict[str, str] = {}  # For each setting that was chosen automatically, the line that says why.
    languages: dict[str, Number] = {}  # Stored tokens. Empty if it is not known.
    decontaminated: dict[str, Sha256] = {}  # Each benchmark or folder that was kept out, with its digest.
    previous: list[Sha256] = []  # The fingerprints of the folders whose documents it leaves out.
    # Hashes of the names that opted out.
    without: list[ShortHash] = []
    without_patterns: Annotated[list[StoredPattern], Field(max_length=MOST_PATTERNS)] = []
    removed: Removed = Removed()

    @property
    def shards(self) -> list[Shard]:
        return [shard for name in SPLITS for shard in self.splits[name].shards]

    @functools.cached_property
    def listing(self) -> dict[str, tuple[str, int | None]]:
        """Return every file but the manifest, with its SHA-256 and, for a shard, its size."""
        shards = {shard.path: (shard.sha256, shard.bytes) for shard in self.shards}
        others = {path: (sha256, None) for path, sha256 in self.files.items()}
        return {**others, **shards}

    @property
    def tokenizer_files(self) -> list[str]:
        return [path for path in self.files if path.startswith("tokenizer/")]

    @property
    def ledger_files(self) -> list[str]:
        return sorted(path for path in self.files if path.startswith("documents/"))

    @property
    def tokens(self) -> int:
        return sum(split.tokens for split in self.splits.values())

    @property
    def characters_per_token(self) -> float:
        return sum(split.characters for split in self.splits.values()) / max(self.tokens, 1)

    @property
    def shard_bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    @property
    def holds_spy(self) -> bool:
        return bool(self.documents.changed.get("spy"))

    @property
    def holds_plain_python(self) -> bool:
        """Tell whether there is Python code not rewritten as SPy. Without counts by language, --language decides."""
        asked_for = str(self.settings.get("language") or "python").lower().split(",")
        languages = self.languages or asked_for
        has_python = not {"python", "python3", "py"}.isdisjoint(languages)
        return self.kind != "conversations" and has_python and not self.settings.get("spy")

    @property
    def shares_pieces(self) -> bool:
        """Tell whether one piece of a row may hold several files."""
        return bool(self.settings.get("repo_context"))

    @property
    def row_fill(self) -> float:
        train = self.splits["train"]
        return train.tokens / max(train.rows * self.seq_length, 1)

    @pydantic.model_validator(mode="after")
    def _adds_up(self) -> Self:
        """Refuse a manifest whose fields contradict each other."""
        if set(self.splits) != set(SPLITS):
            raise ValueError("splits must be train and validation")
        for name, split in self.splits.items():
            rows = sum(shard.rows for shard in split.shards)
            tokens = sum(shard.tokens for shard in split.shards)
            if rows != split.rows or tokens != split.tokens:
                raise ValueError(f"the rows or tokens of {name} are not the sum of its shards'")
            if not all(shard.path.startswith(f"{name}/") and shard.rows for shard in split.shards):
                raise ValueError(f"a shard of {name} is empty or lies in another folder")
        # Version 1 never has repo_context, version 2 always has it, and later ones may.
        if self.format_version < 3 and self.shares_pieces != (self.format_version == 2):
            raise ValueError("settings.repo_context does not go with this format_version")
        if self.documents.read != self.documents.kept + sum(self.documents.dropped.values()):
            raise ValueError("documents read are not those kept plus those dropped")
        paths = [MANIFEST, *self.files, *(shard.path for shard in self.shards)]
        if len(set(paths)) != len(paths):
            raise ValueError("a file is listed twice")
        if not {"tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"} <= set(self.files):
            raise ValueError("the tokenizer's files are not listed")
        if not self.ledger_files or any(path.endswith(".arrow") for path in self.files):
            raise ValueError("the files must hold the ledger, and no shard")
        if self.fingerprint != fingerprint(self.tokenizer.sha256, self.splits):
            raise ValueError("the fingerprint is not that of the listed tokenizer and shards")
        return self


def fingerprint(tokenizer_sha256: str, splits: dict[str, Split]) -> str:
    lines = [f"{name} {shard.content_sha256}" for name in SPLITS for shard in splits[name].shards]
    return hash_lines([tokenizer_sha256, *lines])


def hash_lines(lines: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line.encode(errors="backslashreplace") + b"\n")
    return digest.hexdigest()


def inside(folder: Path, path: str) -> Path:
    """Return a listed file's real path.

    It is refused if a link leads out of the folder, or it is a device or a pipe.
    """
    file = (folder / path).resolve()
    if not file.is_relative_to(folder.resolve()):
        raise CodetuneError(
            f"{folder / path} links to a place outside its folder. Put the file itself there."
        )
    if file.exists() and not file.is_file():
        raise CodetuneError(f"{folder / path} is not a plain file. Get the folder again.")
    return file


def read_manifest(folder: AnyPath) -> Manifest:
    if isinstance(folder, RemotePath):
        if not (folder / MANIFEST).exists():
            raise CodetuneError(f"{folder} has no manifest.json. Check the URL.")
        return parse_manifest((folder / MANIFEST).read_bytes(0, MAX_MANIFEST_BYTES), str(folder / MANIFEST))
    if not (folder / MANIFEST).exists():
        raise CodetuneError(f"{folder} {_why_no_manifest(folder)}")
    with inside(folder, MANIFEST).open("rb") as file:
        return parse_manifest(file.read(MAX_MANIFEST_BYTES), str(folder / MANIFEST))


def _why_no_manifest(folder: Path) -> str:
    """Say what a folder without a manifest seems to be, and what to do."""
    signs = {
        folder / WORK: "is unfinished. Run the command that was writing it again, to carry on.",
        folder / "metrics.jsonl": "is a training run, not a shard folder. A run goes to --model.",
        folder / "config.json": "is a model, not a shard folder. A model goes to --model.",
        folder.parent / MANIFEST: "is part of a shard folder. Pass the folder above it.",
    }
    for sign, text in signs.items():
        if folder.exists() and sign.exists():
            return text
    state = "has no manifest.json" if folder.exists() else "does not exist"
    return f"{state}. Pass a folder that `codetune preprocess` finished."


def parse_manifest(content: bytes, name: str) -> Manifest:
    """Validate a manifest, and fill in what an older format lacks. `name` stands for the file in messages."""
    try:
        manifest = Manifest.model_validate_json(content.removeprefix(codecs.BOM_UTF8))
    except pydantic.ValidationError as error:
        _refuse_manifest(error.errors()[0], name)
    fields = upgraded_fields(manifest.format_version, manifest.settings)
    if manifest.parent and manifest.format_version < 4:
        # `codetune remove` made this folder from the parent. Older formats do not record what it took out, so
        # assume that it took training documents.
        fields["removed"] = Removed(folders=[manifest.parent])
    return manifest.model_copy(update=fields)


def _refuse_manifest(problem: Any, name: str) -> NoReturn:
    """Raise one of pydantic's complaints as our error. A format that is too new is not called damage."""
    version = problem["input"]
    if problem["loc"] == ("format_version",) and isinstance(version, int) and version > FORMAT_VERSION:
        raise CodetuneError(
            f"{name} has format version {version}, and this codetune reads up to {FORMAT_VERSION}. Upgrade codetune."
        )
    field = ".".join(map(str, problem["loc"]))[:_LONGEST_QUOTE]
    reason = problem["msg"].removeprefix("Value error, ")[:_LONGEST_QUOTE]
    detail = f"{field}: {reason}" if field else reason
    raise CodetuneError(f"{name} is damaged ({detail}). Get the folder again.")


def write_manifest(folder: AnyPath, manifest: Manifest) -> None:
    write_text(folder / MANIFEST, json.dumps(manifest.model_dump(mode="json"), indent=2) + "\n")
