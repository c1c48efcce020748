"""Makes a command's flags, and the keys of its --config file, from its settings dataclass."""

import dataclasses
import difflib
import inspect
import tomllib
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from codetune.errors import UsageError
from codetune.options import ARGUMENTS, MOST_USED, ConflictError, Count, Interval, Place, flag, value_type
from codetune.units import parse_count

_MOST_CHOICES_BESIDE_A_FLAG = 4  # More are listed in its help text.
_GROUPS = (
    MOST_USED,
    "Source",
    "Amount",
    "Validation",
    "Tokenizer",
    "Curation",
    "Rewriting",
    "Conversations",
    "others",
    "Sampling",
)

Debug = Annotated[
    bool, typer.Option("--debug", help="Show a traceback on failure.", rich_help_panel="General")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.", rich_help_panel="General")]


class GroupedCommand(TyperCommand):
    """Plain help, in groups. Typer's own groups need rich, which would triple the time that --help takes."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                panel = getattr(parameter, "rich_help_panel", None) or "General"
                group = ARGUMENTS if parameter.param_type_name == "argument" else panel
                names, text = record
                names = names.removesuffix(" <bool>")
                if parameter.default is False:  # Its --no- form serves only to overrule a config file.
                    names = names.partition(" / ")[0]
                    text = text.partition("  [default:")[0]
                groups.setdefault(group, []).append((names, text))
        for name, records in groups.items():
            with formatter.section(name):
                formatter.write_dl(records)


def with_flags_of(settings_type: Any = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn `run(settings, **other_flags)` into a typer command, with a flag for each field of `settings_type`.

    Without a `settings_type`, it takes `run(**other_flags)`. Either command also gets --config and --debug.
    """
    fields = list(dataclasses.fields(settings_type) if settings_type else ())
    # A command's inherited options come first in its class, but not in the order in which one reads them.
    fields.sort(key=_position_in_help)

    def decorate(run: Callable[..., None]) -> Callable[..., None]:
        other_flags = list(inspect.signature(run).parameters.values())
        if settings_type:
            del other_flags[0]  # That is `settings`.

        def command(context: typer.Context, config: Path | None, debug: bool, **values: Any) -> None:
            from codetune.cli.terminal import show_log

            show_log()
            other_values = {parameter.name: values.pop(parameter.name) for parameter in other_flags}
            if settings_type:
                run(_settings(settings_type, _given(values, context), context), **other_values)
            else:
                run(**other_values)

        # Typer reads the flags from a function's signature, so `command` is given one that lists them all.
        parameters = [
            _keyword("context", typer.Context, inspect.Parameter.empty),
            *map(_parameter, fields),
            *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in other_flags),
            _config_parameter(),
            _keyword("debug", Debug, False),
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__doc__ = run.__doc__
        return command

    return decorate


def _config_parameter() -> inspect.Parameter:
    option = typer.Option(
        help="A TOML file with any of these options. Flags win.",
        metavar="<path>",
        rich_help_panel="General",
        callback=_read_config,
        is_eager=True,
    )
    return _keyword("config", Annotated[Path | None, option], None)


def _given(values: dict[str, Any], context: Any) -> dict[str, Any]:
    """Return the values that the user set, by a flag or in the --config file."""
    return {name: values[name] for name in values if context.get_parameter_source(name).name != "DEFAULT"}


def _position_in_help(field: dataclasses.Field[Any]) -> int:
    group = field.metadata["group"]
    return _GROUPS.index(group if group in _GROUPS else "others")


def _settings(settings_type: Any, given: dict[str, Any], context: Any) -> Any:
    """Build the settings. A --config value that conflicts with a flag, as `epochs` with --max-steps, is dropped."""
    try:
        return settings_type(**given)
    except ConflictError as conflict:
        at_odds = [name for name in given if flag(name) in conflict.flags]
        from_file = [name for name in at_odds if context.get_parameter_source(name).name == "DEFAULT_MAP"]
        is_flag_against_file = 0 < len(from_file) < len(at_odds)
        if not is_flag_against_file:
            raise
    return _settings(settings_type, {name: given[name] for name in given.keys() - from_file}, context)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    """Return the parameter from which typer makes a field's flag."""
    kind: Any = value_type(field)
    annotation: Any = kind  # The type that typer parses. The settings convert it further.
    default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
    name = flag(field.name)
    if field.metadata["group"] == ARGUMENTS:
        return _keyword(field.name, Annotated[kind, typer.Argument(help=field.metadata["help"])], default)
    details = {"help": field.metadata["help"], "rich_help_panel": field.metadata["group"]}
    if typing.get_origin(kind) is tuple:
        annotation = list[typing.get_args(kind)[0]] | None  # type: ignore[misc]
        default = default or None
        details["metavar"] = f"<{typing.get_args(field.type)[0].__name__}>"
    elif typing.get_origin(kind) is Literal and len(typing.get_args(kind)) > _MOST_CHOICES_BESIDE_A_FLAG:
        choices = typing.get_args(kind)
        details |= {"metavar": "<name>", "help": f"{details['help']} One of {', '.join(choices)}."}
    elif kind is Count:
        annotation = int | None
        details |= {"parser": _count, "metavar": "<count>"}
    elif kind is Place:
        annotation = str
        details |= {"metavar": "<path>"}
    elif kind is Interval:
        annotation = str | None
        details |= {"metavar": "<steps>"}
    elif kind is bool:
        name += f"/--no-{name.removeprefix('--')}"
    return _keyword(field.name, Annotated[annotation, typer.Option(name, **details)], default)


def _count(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def _config_values(context: typer.Context, path: Path) -> dict[str, Any]:
    """Return a TOML file's top-level keys, overlaid with its table for the running command, if it has one."""
    try:
        file = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path} cannot be opened ({error.strerror}). Check --config.") from error
    except ValueError as error:
        raise UsageError(f"{path} cannot be read as TOML ({error}). Check --config.") from error
    commands = context.find_root().command.list_commands(context)  # type: ignore[attr-defined]
    tables: dict[str, dict[str, Any]] = {
        key: file.pop(key) for key in list(file) if key in commands and isinstance(file[key], dict)
    }
    return file | tables.get(context.info_name or "", {})


def _read_config(context: typer.Context, path: Path | None) -> None:
    """Make the values in the --config file the defaults of the command's flags."""
    if path is None:
        return
    configured = _config_values(context, path)
    known = {
        parameter.opts[0].removeprefix("--").lower(): parameter
        for parameter in context.command.params
        if parameter.name not in ("config", "debug")
    }
    defaults = {}
    for key, value in configured.items():
        name = key.replace("_", "-")
        is_negated = name not in known and name.removeprefix("no-") in known
        if is_negated and isinstance(value, bool):
            name = name.removeprefix("no-")
            value = not value
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            cure = f"Did you mean {close[0]}?" if close else "See --help for its options."
            raise UsageError(f"{path} sets {key}, which `codetune {context.info_name}` does not have. {cure}")
        text = _as_flag_text(value, is_repeatable=known[name].multiple)
        if text is None:
            raise UsageError(
                f"{path} gives {key} a table or a list. Write it as you would after {flag(name)}."
            )
        defaults[str(known[name].name)] = text
    context.default_map = defaults


def _as_flag_text(value: object, is_repeatable: bool) -> str | list[str] | None:
    """Return a TOML value as text, to be checked exactly as a flag is, or None if the flag cannot take its shape."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        return None
    if is_repeatable:
        return [str(item) for item in items]
    return str(items[0]) if len(items) == 1 else None
