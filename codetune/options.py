"""Declares a setting once, as a dataclass field. The flags, the TOML file and the checks are views of it."""

import dataclasses
import logging
import re
import typing
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from codetune.errors import UsageError

log = logging.getLogger(__name__)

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


class IdleError(UsageError):
    """An option was set where it cannot act."""

    def __init__(self, flag: str, situation: str) -> None:
        super().__init__(flag, situation)
        self.flags = [flag]

    def __str__(self) -> str:
        return "{} has no effect {}. Leave it out.".format(*self.args)


class Options:
    """The base of each command's settings. It knows which were passed, even at their default value."""

    __slots__ = ("_given",)  # Apart from the fields, so that `vars` and `asdict` do not show it.
    _given: set[str]

    # Each situation in which options cannot act, as messages put it, and those options.
    IDLE: ClassVar[dict[str, str]] = {}

    def __new__(cls, *positional: Any, **values: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_given", set(values))
        return self

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        for name, value in (state[0] | state[1]).items():
            object.__setattr__(self, name, value)

    def __post_init__(self) -> None:
        check_options(self)
        self._check()

    def _check(self) -> None:
        """Refuses values that make no sense together."""

    def was_given(self, name: str) -> bool:
        return name in self._given

    def is_chosen(self, name: str) -> bool:
        """Whether the user set it. `replace` passes every field, so in a copy only changed ones count."""
        is_passed = name in self._given and not self._given >= vars(self).keys()
        return (is_passed and getattr(self, name) not in (None, ())) or bool(changed(self, name))

    def refuse_idle(self, situation: str) -> None:
        """An option that cannot act is an error. At its default value, which released commands may pass, it warns."""
        if flags := changed(self, *self.IDLE[situation].split()):
            raise IdleError(flags[0], situation)
        self.warn_idle(situation)

    def warn_idle(self, situation: str) -> None:
        for name in self.IDLE[situation].split():
            if self.is_chosen(name):
                log.warning("%s has no effect %s.", as_typed(name, getattr(self, name)), situation)


def option(
    default: T,
    group: str,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    joined: bool = False,
) -> T:
    """A `joined` flag may be repeated, and its values are kept as one text with commas."""
    return dataclasses.field(
        default=default, metadata={"group": group, "help": help, "low": low, "high": high, "joined": joined}
    )


def required(group: str, help: str) -> Any:
    return dataclasses.field(metadata={"group": group, "help": help})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: object) -> str:
    """A setting as it would stand on the command line."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"no {flag(name)}" if value in (None, [], ()) else f"{flag(name)} {value}"


def check_options(settings: Any) -> None:
    """Enforces each field's type, range and choices, and takes a lone string for a tuple or a path."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        kind, choices = typing.get_origin(field.type), typing.get_args(field.type)
        if value is None and (
            kind is not Literal or field.name in ("filters", "precision")
        ):  # There it means none.
            continue
        low, high = field.metadata.get("low"), field.metadata.get("high")
        if field.type in (bool, bool | None):
            if isinstance(value, str) and value.lower() not in ("", "true", "yes", "on", "1"):
                raise UsageError(f"{field.name} takes True or False, not {value!r}.")
            object.__setattr__(settings, field.name, bool(value))
        elif low is not None:
            object.__setattr__(settings, field.name, _number(field, value, low, high))
        elif field.metadata.get("joined") and not isinstance(value, str):
            object.__setattr__(settings, field.name, ",".join(value) or None)
        elif kind is tuple:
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


def _number(field: dataclasses.Field[Any], value: Any, low: float, high: float | None) -> Any:
    is_whole = field.type not in (float, float | None)
    may_be_fraction = field.name == "lora_alpha" or (
        field.name.startswith("max_") and field.name != "max_steps"
    )
    if isinstance(value, str) or (is_whole and not may_be_fraction and (value is True or value % 1 > 0)):
        raise UsageError(f"{flag(field.name)} takes a {'whole ' * is_whole}number, not {value!r}.")
    if not value >= low:
        raise UsageError(f"{flag(field.name)} must be at least {low}, not {value}.")
    if high is not None and not value <= high:
        raise UsageError(f"{flag(field.name)} must be at most {high}, not {value}.")
    return int(value) if is_whole and value % 1 == 0 else value


def changed(settings: Any, *names: str) -> list[str]:
    """The flags among `names` that are not at their default."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    return [flag(name) for name in names if getattr(settings, name) != defaults[name]]


def refuse_together(settings: Any, *names: str) -> None:
    if len(given := changed(settings, *names)) > 1:
        raise ConflictError(given)


def first_change(before: dict[str, Any], now: dict[str, Any], settings: Any) -> tuple[str, str] | None:
    """The first stored setting that differs, and how. One that an older version did not store had its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings)}
    for name, value in now.items():
        is_set = name in defaults and changed(settings, name)
        if (old := before.get(name, defaults[name] if is_set else value)) != value:
            return name, f"{as_typed(name, old)}, and now has {as_typed(name, value)}"
    return None
