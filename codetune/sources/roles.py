"""Decides what each column of a file of records is for."""

import functools
from typing import NamedTuple

from codetune.options import changed
from codetune.sources.header import FIELD, Header, key_of
from codetune.sources.settings import CHAT_COLUMNS, SourceSettings

# For each role, the names that people give its column. Among the details, The Stack's names come first.
_CONTENT = {
    "text": "content code text source_code contents file_content whole_func_string",
    "messages": "messages conversations conversation",
    "prompt": "instruction prompt question query problem task input",
    "response": "output completion response answer solution",
}
DETAILS = {
    "repo": "max_stars_repo_name repo repo_name repository repository_name",
    "path": "max_stars_repo_path path file_path filepath file_name filename",
    "licenses": "max_stars_repo_licenses licenses license licences licence detected_licenses",
    "language": "lang language programming_language",
}
# The Stack names up to three of the repositories that have a file.
OTHER_NAMES = {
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
    "variables": "chat_template_kwargs",
}
_PAIR_DETAILS = {"input": "input", "context": "context", "history": "history"}
# Columns that judge a record, which is bad if one of the first is false or one of the second is true.
GOOD_IF = ("accepted", "resolved", "passed", "success", "succeeded", "solved", "is_correct")
BAD_IF = ("was_rejected", "dismissed")
_MARKS = {
    **{name: f"{name} is_{name} was_{name}" for name in GOOD_IF},
    "was_rejected": "was_rejected is_rejected rejected",
    "dismissed": "dismissed is_dismissed was_dismissed",
    "is_vendor": "is_vendor is_vendored",
    "is_generated": "is_generated",
    "metadata": "metadata meta",  # datatrove and RedPajama keep the details there.
}
_CHOSEN = "chosen chosen_response preferred_output"
_REJECTED = "rejected rejected_response non_preferred_output"
_TRANSCRIPTS = "contents history trajectory dialog dialogue chat turns"  # Conversations, if they are lists.


@functools.lru_cache(64)
def with_details(known: tuple[tuple[str, str], ...], names: tuple[str, ...]) -> dict[str, str]:
    """Return the column of each role: the `known` pairs of role and column, plus details found among `names`.

    A detail describes a document, as its path does. The arguments are tuples so that the result can be cached.
    """
    roles = dict(known)
    header = Header(list(names), "")
    details = DETAILS | _MARKS
    if not roles.keys() & {"text", "middle"}:
        details |= _CHAT_DETAILS
    if "prompt" in roles:
        details |= _PAIR_DETAILS
    # Only in KTO's layouts does a label of 0 mean undesirable. Elsewhere it is a class.
    if roles.keys() & {"messages", "middle"} or key_of(roles.get("response", "")) == "completion":
        details["kto"] = "kto_tag label"
    details |= {name: name for names in OTHER_NAMES.items() for name in names}
    if "messages" in roles:
        details |= {"rejected": _REJECTED, "response": f"{_CHOSEN} {_CONTENT['response']} completions"}
    taken = {*roles.values(), *FIELD.findall(" ".join(roles.values()))}
    for role, spellings in details.items():
        if found := [name for name in header.find(spellings) if name not in taken]:
            roles.setdefault(role, found[0])
    return roles


def content_roles(header: Header, settings: SourceSettings) -> dict[str, str]:
    """Return the columns that hold the content, by role, such as {"text": "code"}. Refuse a file that is ambiguous.

    The layouts are tried in turn: a named text, a gap, named messages, a preference, what the names suggest, a pair.
    """
    if settings.text_column:
        return {"text": header.named(settings.text_column)}
    if not settings.messages_column and (gap := _gap_roles(header, settings)):
        return gap
    preferences = header.find(f"{_CHOSEN} {_REJECTED}")
    chosen = header.find(_CHOSEN) if header.find(_REJECTED) else []  # A preference needs both columns.
    if settings.messages_column:
        roles = {"messages": header.named(settings.messages_column)}
        if chosen and roles["messages"] not in preferences:
            roles["chosen"] = chosen[0]
        return roles

    texts, messages, prompts, responses = _candidates(header)
    has_only_texts = texts and not (messages or prompts)
    if chosen and not settings.response_column and not has_only_texts:
        return _request_of_preference(header, settings, messages, prompts) | {"chosen": chosen[0]}

    if not changed(settings, *CHAT_COLUMNS):  # No option names a column.
        layouts = {"--text-column": texts, "--messages-column": messages}
        layouts["--prompt-column and --response-column"] = prompts if responses else []
        flags = [flag for flag, found in layouts.items() if found]
        if len(flags) > 1:
            header.refuse("can be read in more than one way", f"Choose with {', or '.join(flags)}")
        if messages:
            return {"messages": header.only(messages, "conversations", "--messages-column")}
        if not (prompts and responses):
            return {"text": _text_column(header, texts, is_request=bool(prompts or header.find("role")))}
    prompt, response = _pair_columns(header, settings, prompts, responses)
    return {"prompt": prompt, "chosen" if response in preferences else "response": response}


def _request_of_preference(
    header: Header, settings: SourceSettings, messages: list[str], prompts: list[str]
) -> dict[str, str]:
    """Return the role and column of what a preference's answers reply to, or nothing if it has no such column."""
    if settings.prompt_column:
        return {"prompt": header.named_or_pattern(settings.prompt_column)}
    if messages:
        return {"messages": messages[0]}
    return {"prompt": prompts[0]} if prompts else {}


def _pair_columns(
    header: Header, settings: SourceSettings, prompts: list[str], responses: list[str]
) -> tuple[str, str]:
    """Return the prompt's and the answer's column: the one that an option names, or else the only candidate."""
    if settings.prompt_column:
        prompts = [header.named_or_pattern(settings.prompt_column)]
    if settings.response_column:
        responses = [header.named_or_pattern(settings.response_column)]
    # The column that holds the answer cannot be the prompt too.
    prompt = header.only([name for name in prompts if [name] != responses], "prompts", "--prompt-column")
    return prompt, header.only(responses, "answers", "--response-column")


def _gap_roles(header: Header, settings: SourceSettings) -> dict[str, str] | None:
    """Return the columns of a fill-in-the-middle record's prefix, middle and suffix, or None if any is missing."""
    suffixes = header.find("suffix input_suffix")
    prefixes = header.find("prefix input_prefix prompt")
    middles = header.find("middle completion suggestion response output")
    if settings.prompt_column:
        prefixes = [header.named_or_pattern(settings.prompt_column)]
    if settings.response_column:
        middles = [header.named_or_pattern(settings.response_column)]
    # With a --prompt-column such as '{prefix} {suffix}', the user has made a pair of the record.
    if not (suffixes and prefixes and middles) or suffixes[0] in FIELD.findall(prefixes[0]):
        return None
    if header.find(_CONTENT["text"]) and not changed(settings, *CHAT_COLUMNS):
        header.refuse(
            "may hold code or gaps", "Choose with --text-column, or --prompt-column and --response-column"
        )
    return {
        "prefix": prefixes[0],
        "middle": header.only(middles, "gaps", "--response-column"),
        "suffix": suffixes[0],
    }


class _Candidates(NamedTuple):
    texts: list[str]
    messages: list[str]
    prompts: list[str]
    responses: list[str]


def _candidates(header: Header) -> _Candidates:
    """Return the columns that could hold a text, a conversation, a prompt and a response."""
    messages = header.find(_CONTENT["messages"])
    prompts = header.find(_CONTENT["prompt"])
    responses = header.find(_CONTENT["response"])
    transcripts = [name for name in header.find(_TRANSCRIPTS) if name in header.lists]
    texts = [name for name in header.find(_CONTENT["text"]) if name not in transcripts]
    if not (texts or messages or prompts or responses):  # Only then is an agent's transcript the content.
        messages = transcripts[:1]
    if not (texts or responses):
        responses = header.find("canonical_solution")  # As in HumanEval.
    elif header.find("test_list") and header.find("code") and not responses:  # As in MBPP.
        texts = []
        prompts = prompts or header.find("text")
        responses = header.find("code")
    # `input` is the prompt only if no other column is. Otherwise it is appended to the prompt later.
    prompts = [name for name in prompts if key_of(name) != "input"] or prompts
    if header.find("instruction") and responses:  # Alpaca's `text` repeats its other columns.
        texts = [name for name in texts if key_of(name) != "text"]
    return _Candidates(texts, messages, prompts, responses)


def _text_column(header: Header, texts: list[str], is_request: bool) -> str:
    """Return the column of code, or refuse the file. `is_request` says that it also has a prompt or a role."""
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
    # `content` wins over the other usual names, and `source` is the last resort.
    if candidates := header.find("content") or texts or header.find("source"):
        return header.only(
            candidates, "code", "--text-column, or for pairs --prompt-column and --response-column"
        )
    header.refuse(
        "has no column that looks like code or conversations",
        "Name it with --text-column, --messages-column, or --prompt-column and --response-column",
    )
