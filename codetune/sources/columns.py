"""Finds the columns that matter in a file of records, and makes a document of each record."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import orjson

from codetune.errors import CodetuneError
from codetune.options import changed
from codetune.redaction import redact
from codetune.sources.chat_layouts.parts import UnreadableError
from codetune.sources.chat_layouts.record import read_conversation
from codetune.sources.document import Document
from codetune.sources.settings import CHAT_COLUMNS, SourceSettings
from codetune.sources.unit import Layout

WHOLE_RECORD = "\0"  # As the text column: each document's text is then its whole record, in JSON.

# For each role, the names that people give its column. Among the details, The Stack's names come first.
_CONTENT = {
    "text": "content code text source_code contents file_content whole_func_string",
    "messages": "messages conversations conversation",
    "prompt": "instruction prompt question query problem task input",
    "response": "output completion response answer solution",
}
_DETAILS = {
    "repo": "max_stars_repo_name repo repo_name repository repository_name",
    "path": "max_stars_repo_path path file_path filepath file_name filename",
    "licenses": "max_stars_repo_licenses licenses license licences licence detected_licenses",
    "language": "lang language programming_language",
}
# The Stack names up to three of the repositories that have a file.
_OTHER_NAMES = {
    "max_issues_repo_name": "max_issues_repo_path",
    "max_forks_repo_name": "max_forks_repo_path",
}
_CHAT_DETAILS = {
    "system": "system system_prompt systeminstruction system_instruction instructions",
    "tools": "tools functions toolconfig",
    "kto": "kto_tag",
    "label": "label",
    "images": "images image image_url image_path",
    "videos": "videos video",
    "audios": "audios audio",
}
_CHOSEN = "chosen chosen_response preferred_output"
_REJECTED = "rejected rejected_response non_preferred_output"
_TRANSCRIPTS = "contents history trajectory dialog dialogue chat turns"  # Conversations, if they are lists.
_FIELD = re.compile(r"\{([^{}\n]+)\}")
_PAIR_DETAILS = {"input": "input", "context": "context", "history": "history"}


@dataclass(frozen=True)
class Columns:
    roles: dict[str, str]  # The column of each role.
    # The most characters of a document. None takes whole records, and the roles mean nothing.
    largest: int | None
    unused: list[str]
    patterns: dict[str, list[str]] = field(default_factory=dict)  # The columns in a role's '{a} {b}'.

    @property
    def layout(self) -> Layout:
        if "text" in self.roles or self.largest is None:
            return Layout("code")
        used = ", ".join(
            name if name == role else f"{name} (the {role})" for role, name in self.roles.items()
        )
        if self.roles.keys() & {"chosen", "rejected"}:
            used += ". Of each preference, only the chosen answer is trained"
        unused = f" Not used: {_listed(self.unused)}." if any(map(str.strip, self.unused)) else ""
        return Layout("conversations", f" Columns: {used}.{unused}")

    @property
    def names(self) -> list[str]:
        """Return the columns that must be read."""
        return list(
            dict.fromkeys(
                column for name in self.roles.values() for column in self.patterns.get(name, [name])
            )
        )

    def document(self, record: Mapping[str, Any], location: str) -> Document:
        if self.largest is None:
            return Document(location, orjson.dumps(record, default=str).decode())
        roles = _with_details(tuple(self.roles.items()), tuple(record))  # In JSON, a field may turn up late.
        values = {
            role: _filled(name, record) if name in self.patterns else record.get(name)
            for role, name in roles.items()
        }
        repo, path, licenses, language = map(values.get, _DETAILS)
        document = Document(location, repo=_text(repo), path=_text(path), language=_text(language))
        document.licenses = _licenses(licenses)
        document.other_names = _other_names(values, document)
        content = values.get("text")
        if "text" not in values:
            try:
                document.conversation = read_conversation(values)
                document.text = document.conversation.text()
            except UnreadableError as error:
                document.dropped = error.reason
                if str(error):
                    document.location = f"{location} ({error})"
        elif isinstance(content, bytes):
            try:
                document.text = content.decode()
            except UnicodeDecodeError:
                document.dropped = "undecodable"
        elif isinstance(content, str):
            document.text = content
        else:
            document.dropped = "no_text"
        if len(document.text) > self.largest:  # At once, so that a unit never holds it.
            document.text = ""
            document.conversation = None
            document.dropped = "too_large"
        return document


def _other_names(values: Mapping[str, Any], document: Document) -> tuple[tuple[str, str | None], ...]:
    names: list[tuple[str, str | None]] = []
    for repo_role, path_role in _OTHER_NAMES.items():
        repo = _text(values.get(repo_role))
        path = _text(values.get(path_role))
        if repo and (repo, path) not in [(document.repo, document.path), *names]:
            names.append((repo, path))
    return tuple(names)


def _filled(pattern: str, record: Mapping[str, Any]) -> str:
    """Return a pattern such as '{a} {b}' with the record's values in it."""

    def value(found: re.Match[str]) -> str:
        return "" if record.get(found[1]) is None else str(record[found[1]])

    return _FIELD.sub(value, pattern.replace("\\n", "\n"))


def find_columns(
    names: Iterable[str], file: str, settings: SourceSettings, lists: Collection[str] = ()
) -> Columns:
    """Decide what each column of a file is for. `lists` names those that are known to hold lists."""
    header = _Header(list(names), file, tuple(lists))
    if settings.text_column == WHOLE_RECORD:
        return Columns({str(number): name for number, name in enumerate(header.names)}, None, [])
    roles = _with_details(tuple(_content_roles(header, settings).items()), tuple(header.names))
    if settings.license and "licenses" not in roles:
        header.refuse("has no column of licences", "Leave out --license")
    if twice := [name for name in roles.values() if header.names.count(name) > 1]:
        header.refuse(f"has two columns called {twice[0]}", "Rename one")
    patterns = {name: _FIELD.findall(name) for name in roles.values() if name not in header.names}
    used = {*roles.values(), *(name for fields in patterns.values() for name in fields)}
    return Columns(
        roles,
        settings.max_document_bytes,
        [column for column in header.names if column not in used],
        patterns,
    )


@functools.lru_cache(64)
def _with_details(known: tuple[tuple[str, str], ...], names: tuple[str, ...]) -> dict[str, str]:
    """Add the columns that describe a document, such as its path, to the roles that are known."""
    roles = dict(known)
    header = _Header(list(names), "")
    details = dict(_DETAILS)
    if "text" not in roles:
        details |= _CHAT_DETAILS
    if "prompt" in roles:
        details |= _PAIR_DETAILS
    # Only in KTO's layouts does a label of 0 mean undesirable. Elsewhere it is a class.
    if "messages" in roles or _key(roles.get("response", "")) == "completion":
        details["kto"] = "kto_tag label"
    details |= {name: name for names in _OTHER_NAMES.items() for name in names}
    if "messages" in roles:
        details |= {"rejected": _REJECTED, "response": f"{_CHOSEN} {_CONTENT['response']} completions"}
    taken = {*roles.values(), *_FIELD.findall(" ".join(roles.values()))}
    for role, spellings in details.items():
        if found := [name for name in header.find(spellings) if name not in taken]:
            roles.setdefault(role, found[0])
    return roles


@dataclass(frozen=True)
class _Header:
    names: list[str]
    file: str
    lists: tuple[str, ...] = ()

    def find(self, spellings: str) -> list[str]:
        return [name for key in spellings.split() for name in dict.fromkeys(self.names) if _key(name) == key]

    def named(self, wanted: str) -> str:
        found = [wanted] if wanted in self.names else self.find(_key(wanted))
        return found[0] if found else self.refuse(f"has no column {wanted!r}", "Name one of them")

    def named_or_pattern(self, wanted: str) -> str:
        if wanted in self.names or not _FIELD.search(wanted):
            return self.named(wanted)
        return _FIELD.sub(lambda found: f"{{{self.named(found[1])}}}", wanted)

    def only(self, candidates: list[str], what: str, flag: str) -> str:
        if len(candidates) > 1:
            self.refuse(f"could hold its {what} in {' or '.join(candidates)}", f"Choose with {flag}")
        return (
            candidates[0] if candidates else self.refuse(f"has no column of {what}", f"Name it with {flag}")
        )

    def refuse(self, problem: str, cure: str) -> NoReturn:
        raise CodetuneError(f"{self.file} {problem}; its columns are: {_listed(self.names)}. {cure}.")


def _content_roles(header: _Header, settings: SourceSettings) -> dict[str, str]:
    """Return the columns of the text, the conversation or the pair. Refuse a file that could be read in two ways."""
    if settings.text_column:
        return {"text": header.named(settings.text_column)}
    preferences = header.find(f"{_CHOSEN} {_REJECTED}")
    chosen = header.find(_CHOSEN) if header.find(_REJECTED) else []
    if settings.messages_column:
        roles = {"messages": header.named(settings.messages_column)}
        if chosen and roles["messages"] not in preferences:
            roles["chosen"] = chosen[0]
        return roles

    texts, messages, prompts, responses = _candidates(header)
    if chosen and not settings.response_column and (messages or prompts or not texts):
        if settings.prompt_column:
            return {"prompt": header.named_or_pattern(settings.prompt_column), "chosen": chosen[0]}
        if messages:
            return {"messages": messages[0], "chosen": chosen[0]}
        return {"prompt": prompts[0], "chosen": chosen[0]} if prompts else {"chosen": chosen[0]}

    if not changed(settings, *CHAT_COLUMNS):
        layouts = {"--text-column": texts, "--messages-column": messages}
        layouts["--prompt-column and --response-column"] = responses and prompts
        flags = [flag for flag, found in layouts.items() if found]
        if len(flags) > 1:
            header.refuse("can be read in more than one way", f"Choose with {', or '.join(flags)}")
        if messages:
            return {"messages": header.only(messages, "conversations", "--messages-column")}
        if not (prompts and responses):
            return {"text": _text_column(header, texts, is_request=bool(prompts or header.find("role")))}

    if settings.prompt_column:
        prompts = [header.named_or_pattern(settings.prompt_column)]
    if settings.response_column:
        responses = [header.named_or_pattern(settings.response_column)]
    prompt = header.only([name for name in prompts if [name] != responses], "prompts", "--prompt-column")
    response = header.only(responses, "answers", "--response-column")
    return {"prompt": prompt, "chosen" if response in preferences else "response": response}


def _candidates(header: _Header) -> tuple[list[str], list[str], list[str], list[str]]:
    """Return the columns that could hold a text, a conversation, a prompt and a response."""
    texts, messages, prompts, responses = map(header.find, _CONTENT.values())
    transcripts = [name for name in header.find(_TRANSCRIPTS) if name in header.lists]
    texts = [name for name in texts if name not in transcripts]
    if not (texts or responses):
        if not (messages or prompts):
            messages = transcripts[:1]
        responses = header.find("canonical_solution")  # As in HumanEval.
    elif header.find("test_list") and header.find("code") and not responses:  # As in MBPP.
        texts = []
        prompts = prompts or header.find("text")
        responses = header.find("code")
    # Beside another prompt, `input` is joined to that one.
    prompts = [name for name in prompts if _key(name) != "input"] or prompts
    if header.find("instruction") and responses:  # Alpaca's `text` repeats its other columns.
        texts = [name for name in texts if _key(name) != "text"]
    return texts, messages, prompts, responses


def _text_column(header: _Header, texts: list[str], is_request: bool) -> str:
    if texts and is_request:
        header.refuse(
            "may hold code or conversations",
            "Choose with --text-column, or --prompt-column and --response-column",
        )
    if not texts and header.find("blob_id"):
        header.refuse(
            "holds the ids of files but not their text, as the-stack-v2 does",
            "Use a dataset with the text, such as bigcode/the-stack-dedup",
        )
    if candidates := header.find("content") or texts or header.find("source"):
        return header.only(
            candidates, "code", "--text-column, or for pairs --prompt-column and --response-column"
        )
    header.refuse(
        "has no column that looks like code or conversations",
        "Name it with --text-column, --messages-column, or --prompt-column and --response-column",
    )


def _listed(names: list[str]) -> str:
    """Return column names for a message. They are redacted, since in a file without a header they are data."""
    return ", ".join(redact(name)[:60] for name in names[:40]) or "none"


def _key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip() or None


def _licenses(value: object) -> list[str] | None:
    """Return a record's licences. A list that went through a CSV file is a text such as ['MIT', 'Apache-2.0']."""
    if isinstance(value, str) and value.startswith("["):
        value = re.findall(r"""["']([^"']+)["']""", value)
    return list(filter(None, map(_text, value if isinstance(value, list) else [value]))) or None
