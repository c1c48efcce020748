"""Declares a setting once, as a dataclass field. The flags, the TOML file and the checks are views of it.

Settings are plain values, so equal settings act alike. None means automatic: the stage's `resolve` function decides.
"""

import dataclasses
import re
import types
import typing
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from codetune.buckets import AnyPath, RemotePath
from codetune.errors import UsageError

T = TypeVar("T")

Count = Annotated[int, "count"]
"""A whole number that the command line also takes as 500M or 2B."""

Place = Annotated[AnyPath, "place"]
"""A local path, or the URL of one in a bucket."""

Interval = int | str
"""A number of steps, or "epoch"."""

MOST_USED = "Most used"
"""The group of flags with which --help opens."""

ARGUMENTS = "Arguments"
"""The group of settings that the command line takes without a flag."""


class ConflictError(UsageError):
    """Two options that exclude each other were both set."""

    def __init__(self, flags: list[str]) -> None:
        super().__init__(flags)
        self.flags = flags

    def __str__(self) -> str:
        return f"{' and '.join(self.flags)} exclude each other. Pass one of them."


class Options:
    """The base of each command's settings, which checks them when they are made."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))
        self._check()

    def _check(self) -> None:
        """Refuse values that make no sense together."""


def option(default: T, group: str, help: str, *, low: float | None = None, high: float | None = None) -> T:
    return dataclasses.field(
        default=default, metadata={"group": group, "help": help, "low": low, "high": high}
    )


def required(group: str, help: str) -> Any:
    return dataclasses.field(metadata={"group": group, "help": help})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: object) -> str:
    """Return a setting as it would stand on the command line."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"no {flag(name)}" if value in (None, [], ()) else f"{flag(name)} {value}"


def value_type(field: dataclasses.Field[Any]) -> Any:
    """Return the field's type without the None that stands for automatic. The only wider union is `Interval`."""
    if typing.get_origin(field.type) not in (typing.Union, types.UnionType):
        return field.type
    members = [member for member in typing.get_args(field.type) if member is not types.NoneType]
    return members[0] if len(members) == 1 else Interval


def checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """Return the value in the field's type, or refuse it.

    None stands for the field's default, a lone value for a tuple of one, and a string for a path.
    """
    if value is None:
        return None if field.default is dataclasses.MISSING else field.default
    kind = value_type(field)
    if kind is bool:
        if isinstance(value, str):
            raise UsageError(f"{field.name} takes True or False, not {value!r}.")
        return bool(value)
    if kind in (int, float, Count):
        return _number(field, value)
    if typing.get_origin(kind) is tuple:
        items = [value] if isinstance(value, str | Path | float | int) else value
        item_type = typing.get_args(kind)[0]
        return tuple(item_type(item) for item in items)
    if kind is Place and (isinstance(value, RemotePath) or "://" in str(value)):
        return _in_a_bucket(field, value)
    if kind in (Path, Place):
        if re.match(r"\w\w+:/", str(value)):  # A URL's scheme. One letter would be a Windows drive.
            raise UsageError(f"{flag(field.name)} takes a local path. `codetune copy` moves shards to a URL.")
        return Path(value).expanduser()
    if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
        choices = ", ".join(typing.get_args(kind))
        raise UsageError(f"{flag(field.name)} takes one of {choices}, not {value!r}.")
    return value


def _in_a_bucket(field: dataclasses.Field[Any], value: str | RemotePath) -> RemotePath:
    url = value.url if isinstance(value, RemotePath) else value
    if url.startswith(("hf://", "http://", "https://", "file://")) or "?" in url:
        raise UsageError(
            f"{flag(field.name)} takes a path, or a bucket's URL with no query. `codetune copy` goes elsewhere."
        )
    return RemotePath(url.rstrip("/"))


def _number(field: dataclasses.Field[Any], value: Any) -> int | float:
    """Return a number of the field's type and within its bounds, or refuse it. NaN is within no bounds."""
    name = flag(field.name)
    low = field.metadata.get("low")
    high = field.metadata.get("high")
    is_whole = value_type(field) is not float
    if isinstance(value, str) or value is True or (is_whole and value % 1 != 0):
        raise UsageError(f"{name} takes {'a whole number' if is_whole else 'a number'}, not {value!r}.")
    if low is not None and not value >= low:
        raise UsageError(f"{name} must be at least {low}, not {value}.")
    if high is not None and not value <= high:
        raise UsageError(f"{name} must be at most {high}, not {value}.")
    return int(value) if is_whole else value


def changed(settings: Any, *names: str) -> list[str]:
    """Return the flags among `names` that are not at their default."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    return [flag(name) for name in names if getattr(settings, name) != defaults[name]]


def refuse_together(settings: Any, *names: str) -> None:
    flags = changed(settings, *names)
    if len(flags) > 1:
        raise ConflictError(flags)


def refuse_unused(settings: Any, *names: str, where: str) -> None:
    """Refuse options that cannot act here, if passing over them would give other data than the user expects."""
    if flags := changed(settings, *names):
        raise UsageError(f"{flags[0]} has no effect {where}. Leave it out.")


def choice_line(choice: str, reason: str, flags: str) -> str:
    """Return the line that tells the user of an automatic choice."""
    return f"{choice}, because {reason}. {flags} overrides this."


def first_change(before: dict[str, Any], now: dict[str, Any]) -> tuple[str, str] | None:
    """Return the first setting that differs, if any, as ("seed", "--seed 1, and now has --seed 2")."""
    for name, value in now.items():
        if before.get(name) != value:
            return name, f"{as_typed(name, before.get(name))}, and now has {as_typed(name, value)}"
    return None
