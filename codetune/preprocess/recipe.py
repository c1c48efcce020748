"""The resolved settings, in one group for each kind of step. The defaults are those of the flags.

A field has the name of its flag, under which the manifest stores it too. Two groups may share a field.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from codetune.sources.languages import languages_in
from codetune.sources.settings import SourceSettings

Group = TypeVar("Group")


@dataclass(frozen=True, kw_only=True)
class Curation:
    """Which documents are kept, and how their text is changed."""

    language: str | None = None
    exclude: tuple[str, ...] = ()
    license: tuple[str, ...] = ()
    max_document_bytes: int = SourceSettings.max_document_bytes
    filters: str = "default"
    max_line_length: int = 1000
    max_mean_line_length: float = 100.0
    min_alphanumeric: float = 0.25
    min_comment_share: float = 0.0
    max_comment_share: float = 1.0
    keep_generated: bool = False
    dedup: str = "exact"
    secrets: str = "redact"
    clean_responses: bool = False
    require_syntax: bool | None = None  # None drops Python that does not parse only where SPy needs it to.
    spy: bool = False
    spy_check: bool = False

    @property
    def languages(self) -> tuple[str, ...]:
        return languages_in(self.language)


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """How many documents are taken, and which of them are held out."""

    limit: int | None = None
    max_tokens: int | None = None
    sample: float = 1.0
    validation_dataset: str | None = None
    validation_fraction: float = 0.005
    validation_size: int | None = None
    # It has no flag. If the fraction gives fewer files of code, this many are held out.
    validation_files: int = 0
    hold_out: tuple[str, ...] = ()
    hold_out_by: str = "text"
    seed: int = 0

    @property
    def held_out_share(self) -> float:
        if self.validation_size or self.validation_dataset or self.hold_out:
            return 0.0
        return self.validation_fraction


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How a document becomes tokens."""

    eos_token: str | None = None
    control_tokens: str = "text"
    spy: bool = False
    idioms: int = 0
    repo_context: bool = False
    fim_rate: float = 0.0
    fim_spm_rate: float = 0.5
    template: str | None = None
    template_arg: tuple[str, ...] = ()
    train_on_eos: bool = True
    too_long: str = "drop"
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How tokens are laid out in rows and shards."""

    seq_length: int = 1024
    packing: str = "best-fit"
    shard_size: int = 16_000_000
    repo_context: bool = False


@dataclass(frozen=True)
class Recipe:
    """All that decides which tokens come of a source."""

    source: SourceSettings
    curation: Curation
    splitting: Splitting
    encoding: Encoding
    packing: Packing

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """Sort settings into the groups. One that `values` lacks gets its default."""
        language = ",".join(values.get("language", ()))  # The manifest holds them as one text.
        values = values | {"language": language or None}
        return cls(
            _group_of(SourceSettings, values),
            _group_of(Curation, values),
            _group_of(Splitting, values),
            _group_of(Encoding, values),
            _group_of(Packing, values),
        )

    def values(self) -> dict[str, Any]:
        """Return every setting by its name."""
        return {name: value for group in vars(self).values() for name, value in vars(group).items()}

    def stored(self) -> dict[str, Any]:
        """Return the settings as the manifest holds them. It describes the sources in a field of their own."""
        values = self.values()
        del values["dataset"], values["validation_dataset"]
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _group_of(group: type[Group], values: dict[str, Any]) -> Group:
    names = {field.name for field in dataclasses.fields(group)}  # type: ignore[arg-type]
    return group(**{name: value for name, value in values.items() if name in names})
