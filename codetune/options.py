"""Declares a setting once, as a dataclass field. The flags, the TOML file and the checks are views of it."""

import dataclasses
import re
import typing
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from codetune.errors import UsageError

T = TypeVar("T")

Count = Annotated[int, "count"]
"""A whole number that the command line also takes as 500M or 2B."""

Interval = int | str
"""A number of steps, or "epoch"."""


class ConflictError(UsageError):
    """Two options that exclude each other were both set."""

    def __init__(self, flags: list[str]) -> None:
        super().__init__(flags)
        self.flags = flags

    def __str__(self) -> str:
        return f"{' and '.join(self.flags)} exclude each other. Pass one of them."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The base of each command's settings. It knows which were passed, even at their default value."""

    given: dataclasses.InitVar[frozenset[str]] = (
        frozenset()
    )  # An InitVar is no field, but `replace` hands it on.

    def __new__(cls, **values: Any) -> Self:
        self = super().__new__(cls)
        passed = frozenset(name for name, value in values.items() if value not in (None, (), []))
        object.__setattr__(self, "given", values.get("given", passed))
        return self

    def __post_init__(self, given: frozenset[str]) -> None:
        check_options(self)
        self._check()

    def _check(self) -> None:
        """Refuses values that make no sense together."""

    def was_given(self, name: str) -> bool:
        return name in vars(self)["given"] or bool(changed(self, name))


def option(default: T, group: str, help: str, *, low: float | None = None, high: float | None = None) -> T:
    return dataclasses.field(
        default=default, metadata={"group": group, "help": help, "low": low, "high": high}
    )


def required(group: str, help: str) -> Any:
    return dataclasses.field(metadata={"group": group, "help": help})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: object) -> str:
    """A setting as it would stand on the command line."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"no {flag(name)}" if value in (None, []) else f"{flag(name)} {value}"


def check_options(settings: Any) -> None:
    """Enforces each field's range and choices, and takes a lone string for a tuple or a path."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if value is None:
            continue
        kind, choices = typing.get_origin(field.type), typing.get_args(field.type)
        low, high = field.metadata.get("low"), field.metadata.get("high")
        if kind is tuple:
            items = [value] if isinstance(value, str | Path | float | int) else value
            object.__setattr__(settings, field.name, tuple(choices[0](item) for item in items))
        elif Path in (field.type, *choices):
            if re.match(r"\w\w+:/", str(value)):
                raise UsageError(
                    f"{flag(field.name)} takes a local path. `codetune copy` moves shards to a URL."
                )
            object.__setattr__(settings, field.name, Path(value).expanduser())
        elif kind is Literal and value not in choices:
            raise UsageError(f"{flag(field.name)} takes one of {', '.join(choices)}, not {value!r}.")
        elif low is not None and not value >= low:
            raise UsageError(f"{flag(field.name)} must be at least {low}, not {value}.")
        elif high is not None and not value <= high:
            raise UsageError(f"{flag(field.name)} must be at most {high}, not {value}.")


def changed(settings: Any, *names: str) -> list[str]:
    """The flags among `names` that are not at their default."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    return [flag(name) for name in names if getattr(settings, name) != defaults[name]]


def refuse_together(settings: Any, *names: str) -> None:
    if len(given := changed(settings, *names)) > 1:
        raise ConflictError(given)


def refuse_unused(settings: Any, why: str, *names: str) -> None:
    """Every option acts or is an error: refuses those of `names` that were set though they cannot act."""
    if given := changed(settings, *names):
        raise UsageError(f"{given[0]} has no effect {why}. Leave it out.")
