"""Makes a document of each record, from the columns that matter."""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from codetune.encode.gap_records import GapRecord
from codetune.sources.authorship.reasons import GENERATED, VENDORED
from codetune.sources.chat_layouts.parts import UnreadableError, parsed
from codetune.sources.chat_layouts.record import read_conversation
from codetune.sources.chat_layouts.sharegpt import is_true
from codetune.sources.conditions import is_among, parse_conditions
from codetune.sources.datafile import format_of
from codetune.sources.document import Document
from codetune.sources.header import FIELD, Header, key_of, listed
from codetune.sources.roles import BAD_IF, DETAILS, GOOD_IF, OTHER_NAMES, content_roles, with_details
from codetune.sources.settings import SourceSettings
from codetune.sources.unit import Layout

WHOLE_RECORD = "\0"  # As the text column: each document's text is then its whole record, in JSON.

_YES = ["true", "1", "yes"]


@dataclass(frozen=True)
class Columns:
    """How one file's records are read. A role, such as `text` or `path`, is what a column is for; see roles.py."""

    roles: dict[str, str]  # The column of each role.
    settings: SourceSettings
    unused: list[str] = field(default_factory=list)
    patterns: dict[str, list[str]] = field(default_factory=dict)  # The columns in a role's '{a} {b}'.
    # The values that --where wants, for a column or for a key inside one.
    conditions: dict[tuple[str, ...], list[str]] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        """Return the kind of the records, and for gaps and conversations a note on which columns are read."""
        if "text" in self.roles or self.settings.text_column == WHOLE_RECORD:
            return Layout("code")
        used = ", ".join(
            name if name == role else f"{name} (the {role})"
            for role, name in self.roles.items()
            if role != "was_rejected"  # This role also picks up a preference's column `rejected`.
        )
        if self.roles.keys() & {"chosen", "rejected"}:
            used += ". Of each preference, only the chosen answer is trained"
        unused = f" Not used: {listed(self.unused)}." if any(map(str.strip, self.unused)) else ""
        return Layout("gaps" if "middle" in self.roles else "conversations", f" Columns: {used}.{unused}")

    @property
    def names(self) -> list[str]:
        """Return the columns that must be read."""
        of_roles = [column for name in self.roles.values() for column in self.patterns.get(name, [name])]
        return list(dict.fromkeys([*of_roles, *(keys[0] for keys in self.conditions)]))

    def document(self, record: Mapping[str, Any], location: str) -> Document:
        """Return a record as a document, with the reason if it is dropped. `location` is its file and line or row."""
        if self.settings.text_column == WHOLE_RECORD:
            return Document(location, orjson.dumps(record, default=str).decode())
        # Roles are looked for again in each record, since in JSON a later one may have more keys.
        roles = with_details(tuple(self.roles.items()), tuple(record))
        values = self._values_by_role(record, roles)
        repo, path, licenses, language = map(values.get, DETAILS)
        document = Document(location, repo=_text(repo), path=_text(path), language=_text(language))
        document.licenses = _licenses(licenses)
        document.other_names = _other_names(values, document)
        document.dropped = self._why_unwanted(record, values, roles)
        if not document.dropped:
            _read_content(values, document)
        if len(document.text) > self.settings.max_document_bytes:  # At once, so that a unit never holds it.
            document.text = ""
            document.conversation = None
            document.gap = None
            document.dropped = "too_large"
        return document

    def _values_by_role(self, record: Mapping[str, Any], roles: dict[str, str]) -> dict[str, Any]:
        """Return a record's cell for each role. What the columns lack is filled in from its `metadata`."""
        values = {
            role: _filled(name, record) if name in self.patterns else record.get(name)
            for role, name in roles.items()
        }
        if _names_a_file_of_records(values.get("path"), roles.get("path", ""), values.get("text")):
            del values["path"]  # It says where a tool found the record, not where the code lies.
        for role, value in _details_in(values.get("metadata"), values.get("text")).items():
            if values.get(role) is None:
                values[role] = value
        return values

    def _why_unwanted(
        self, record: Mapping[str, Any], values: dict[str, Any], roles: dict[str, str]
    ) -> str | None:
        """Return why a record is dropped, if it is: by --where, or by a mark such as `passed` or `is_vendor`.

        For each role, `values` has the record's cell and `roles` has the column's name.
        """
        if not all(is_among(_cell(record, keys), wanted) for keys, wanted in self.conditions.items()):
            return "not_selected"
        # --where overrules the mark in a column that it names.
        named = {key_of(keys[-1]) for keys in self.conditions}
        marks = {role: value for role, value in values.items() if key_of(roles.get(role, role)) not in named}
        if not all(is_true(marks[role]) for role in GOOD_IF if role in marks):
            return "undesirable"
        # In a preference, `rejected` holds the worse answer and is no mark.
        if "chosen" not in roles and any(is_among(marks[role], _YES) for role in BAD_IF if role in marks):
            return "undesirable"
        if self.settings.filters == "none":
            return None
        if "is_vendor" in marks and is_among(marks["is_vendor"], _YES):
            return VENDORED
        is_generated = "is_generated" in marks and is_among(marks["is_generated"], _YES)
        return GENERATED if is_generated and not self.settings.keep_generated else None


def find_columns(
    names: Iterable[str], file: str, settings: SourceSettings, lists: Collection[str] = ()
) -> Columns:
    """Decide what each column of a file is for. `lists` names those that are known to hold lists."""
    header = Header(list(names), file, tuple(lists))
    if settings.text_column == WHOLE_RECORD:
        return Columns({str(number): name for number, name in enumerate(header.names)}, settings)
    roles = with_details(tuple(content_roles(header, settings).items()), tuple(header.names))
    if settings.license and not roles.keys() & {"licenses", "metadata"}:
        header.refuse("has no column of licences", "Leave out --license")
    if twice := [name for name in roles.values() if header.names.count(name) > 1]:
        header.refuse(f"has two columns called {twice[0]}", "Rename one")
    patterns = {name: FIELD.findall(name) for name in roles.values() if name not in header.names}
    conditions = {_keys_of(name, header): values for name, values in parse_conditions(settings.where).items()}
    used = {*roles.values(), *(name for fields in patterns.values() for name in fields)}
    used.update(keys[0] for keys in conditions)
    unused = [column for column in header.names if column not in used]
    return Columns(roles, settings, unused, patterns, conditions)


def _keys_of(name: str, header: Header) -> tuple[str, ...]:
    """Return the column that --where names, and for `metadata.stars` the keys inside it too."""
    column, *inner = name.split(".")
    if inner and name not in header.names and column in header.names:
        return (column, *inner)
    if name not in header.names and not header.find(key_of(name)):
        header.refuse(f"has no column {name!r}", "Name one of them in --where")
    return (header.named(name),)


def _cell(record: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    value = record.get(keys[0])
    for key in keys[1:]:
        value = _as_mapping(value).get(key)
    return value


def _as_mapping(cell: Any) -> dict[str, Any]:
    """Return the keys and values in a cell, which a table holds as text."""
    if isinstance(cell, str) and cell.startswith("{"):
        with contextlib.suppress(UnreadableError):
            cell = parsed(cell, "metadata")
    return cell if isinstance(cell, dict) else {}


def _details_in(cell: Any, text: Any) -> dict[str, Any]:
    """Return the details in a cell of metadata, such as the path and licence, by role. `text` is the record's."""
    metadata = {str(key): value for key, value in _as_mapping(cell).items()}
    if not metadata:
        return {}
    if "language_score" in metadata:  # Then datatrove has put a natural language there.
        metadata.pop("language", None)
    # Claiming a text column keeps `with_details` from looking for a conversation's details, such as `tools`.
    roles = with_details((("text", ""),), tuple(metadata))
    details = {role: metadata[key] for role, key in roles.items() if key}
    if _names_a_file_of_records(details.get("path"), roles.get("path", ""), text):
        del metadata[roles["path"]]
        return _details_in(metadata, text)  # Another key may hold the code's own path.
    return details


def _names_a_file_of_records(path: Any, column: str, text: Any) -> bool:
    """Tell whether a path is that of the file in which a tool found the record, as datatrove's `file_path` is."""
    if not isinstance(path, str) or not format_of(path):
        return False
    if not path.lower().endswith((".json", ".jsonl", ".csv", ".tsv")):
        return True
    # Such a file may be the document itself, as package.json is. Its column and its text decide.
    is_json = isinstance(text, str) and text.lstrip().startswith(("{", "["))
    return key_of(column) == "file_path" and not is_json


def _read_content(values: dict[str, Any], document: Document) -> None:
    """Give a document its text, its gap or its conversation, or else the reason why it has none."""
    content = values.get("text")
    if "text" not in values:
        try:
            if "middle" in values:
                document.gap = _read_gap(values)
                document.text = document.gap.text()
            else:
                document.conversation = read_conversation(values)
                document.text = document.conversation.text()
        except UnreadableError as error:
            document.dropped = error.reason
            if str(error):
                document.location = f"{document.location} ({error})"
    elif isinstance(content, bytes):
        try:
            document.text = content.decode()
        except UnicodeDecodeError:
            document.dropped = "undecodable"
    elif isinstance(content, str):
        document.text = content
    else:
        document.dropped = "no_text"


def _read_gap(values: dict[str, Any]) -> GapRecord:
    """Read a record's prefix, middle and suffix. Any may be empty: an empty middle says that nothing is missing."""
    if not is_true(values.get("kto")):
        raise UnreadableError("its label is false", "undesirable")
    if values["middle"] is None:
        raise UnreadableError("", "no_answer")
    parts = ["" if values[role] is None else values[role] for role in GapRecord._fields]
    if not all(isinstance(part, str) for part in parts):
        raise UnreadableError("a part of its gap is no text", "bad_record")
    return GapRecord(*parts)


def _other_names(values: Mapping[str, Any], document: Document) -> tuple[tuple[str, str | None], ...]:
    """Return the further repositories in which The Stack found a document, each with its path there."""
    names: list[tuple[str, str | None]] = []
    for repo_role, path_role in OTHER_NAMES.items():
        repo = _text(values.get(repo_role))
        path = _text(values.get(path_role))
        if repo and (repo, path) not in [(document.repo, document.path), *names]:
            names.append((repo, path))
    return tuple(names)


def _filled(pattern: str, record: Mapping[str, Any]) -> str:
    """Return a pattern such as '{a} {b}' with the record's values in it."""

    def value(found: re.Match[str]) -> str:
        return "" if record.get(found[1]) is None else str(record[found[1]])

    return FIELD.sub(value, pattern.replace("\\n", "\n"))


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip() or None


def _licenses(value: object) -> list[str] | None:
    """Return a record's licences. A list that went through a CSV file is a text such as ['MIT', 'Apache-2.0']."""
    if isinstance(value, str) and value.startswith("["):
        value = re.findall(r"""["']([^"']+)["']""", value)
    return list(filter(None, map(_text, value if isinstance(value, list) else [value]))) or None
