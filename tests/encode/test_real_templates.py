"""The chat templates that TRL's wheel holds, each with a stand-in tokenizer that has its control tokens."""

import importlib.util
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from codetune import CodetuneError
from codetune.encode.chat.masking import ChatEncoder
from codetune.models.chat_template import RejectedError
from codetune.models.compat import with_early_exits
from codetune.models.tokenizer import load_tokenizer
from codetune.sources.chat_layouts.record import read_conversation
from tests import tiny
from tests.encode.conftest import trained

pytestmark = pytest.mark.slow

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
CONTROL = re.compile(
    r"""<[|｜][^<>|｜\s'"]{1,30}[|｜]>|<\|/?[a-z_]+\|?>|<[a-z_]+\|>|\[/?[A-Z_]{3,}\]|\[gMASK\]|〈\|EOS\|〉"""
    r"|<(?:start_of_turn|end_of_turn|sop|end_of_utterance|/s|/assistant)>"
)
HEADER = re.compile(r"[^A-Za-z]*(?:start\W+|im_start\W+|turn\W+)?(?:assistant|model|user)\b", re.IGNORECASE)
ONLY_PICTURES = ("idefics2", "idefics3", "llava_next", "smolvlm")  # They take no plain text as a content.


def user(text):
    return {"role": "user", "content": text}


def answer(text, *calls, **more):
    calls = [
        {
            "id": f"call0000{n}",
            "type": "function",
            "function": {"name": "read_file", "arguments": json.dumps({"path": f"Call{n}"})},
        }
        for n in calls
    ]
    return {"role": "assistant", "content": text, **more} | ({"tool_calls": calls} if calls else {})


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": text}


SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": "Where."}},
    "required": ["path"],
}
TOOLS = [
    {"type": "function", "function": {"name": "read_file", "description": "Reads.", "parameters": SCHEMA}}
]
CONVERSATIONS = {
    "plain": [user("Question1"), answer("Answer1")],
    "system": [{"role": "system", "content": "System1"}, user("Question1"), answer("Answer1")],
    "turns": [
        user("Question1 \n"),
        answer("Answer1\n"),
        user("Question2"),
        answer("Wrong1", weight=0),
        user("Question3"),
        answer("Answer2"),
    ],
    "reasoning": [
        user("Question1"),
        answer("Answer1", reasoning_content="Thought1"),
        user("Question2"),
        answer("Answer2", reasoning_content="Thought2"),
    ],
    "tools": [
        user("Question1"),
        answer(None, 1),
        result(1, "Result1\n"),
        answer("Answer1", 2),
        result(2, ""),
        answer("Answer2"),
        user("Question2"),
        answer(None, 3),
    ],
    "a call before a blank": [
        user("Question1"),
        answer(None, 1),
        result(1, "Result1"),
        answer(None, 2),
        user(""),
        answer("Wrong1", weight=0),
        user("Question2"),
        answer("Answer1"),
    ],
    "two turns of calls": [
        user("Question1"),
        answer(None, 1),
        answer(None, 2),
        result(2, "Result2"),
        answer("Answer1"),
    ],
    "parallel calls": [
        user("Question1"),
        answer(None, 1, 2),
        result(1, "Result1"),
        result(2, "Result2"),
        answer("Answer1"),
    ],
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    built = tiny.byte_level(special=("<EOS>", "<BOS>"))
    return load_tokenizer(
        tiny.save_tokenizer(tmp_path_factory.mktemp("base"), built, eos_token="<EOS>", bos_token="<BOS>")
    )


def renderings(jinja, messages, tools):
    """What transformers makes of it, in each form in which people pass a call."""
    for content, parse in itertools.product(({}, {"content": ""}, {"content": None}), (json.loads, str)):
        formed = [
            content
            | {k: v for k, v in m.items() if v is not None}
            | (
                {
                    "tool_calls": [
                        c | {"function": c["function"] | {"arguments": parse(c["function"]["arguments"])}}
                        for c in m["tool_calls"]
                    ]
                }
                if "tool_calls" in m
                else {}
            )
            for m in messages
        ]
        try:
            yield render_jinja_template(
                [formed], tools, chat_template=jinja, bos_token="<BOS>", eos_token="<EOS>"
            )[0][0]
        except Exception:
            continue


def words(text, kinds):
    return set(re.findall(rf"(?:{kinds})\d", str(text)))


@pytest.mark.parametrize("name", NAMES)
def test_each_conversation_gets_the_right_mask_or_a_true_refusal(base, name):
    jinja = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = replace(base.with_tokens(CONTROL.findall(jinja), special=True), chat_template=jinja)
    if name in ONLY_PICTURES:
        with pytest.raises(CodetuneError):
            ChatEncoder(tokenizer, name)
        return
    encoder, built = ChatEncoder(tokenizer, name), tokenizer.build()
    for kind, messages in CONVERSATIONS.items():
        tools = TOOLS if words(messages, "Call") else None
        needed = words(messages, "Call|Result|Question")
        try:
            example = encoder.example(
                read_conversation({"messages": messages, "tools": tools}), "here", 10**6, True
            )
        except (CodetuneError, RejectedError):
            assert not any(
                needed <= words(text, "Call|Result|Question") for text in renderings(jinja, messages, tools)
            ), kind
            continue
        runs = [
            [token for token, _ in run]
            for is_trained, run in itertools.groupby(
                zip(example.ids.tolist(), example.mask, strict=True), lambda pair: pair[1]
            )
            if is_trained
        ]
        text, trained = built.decode(example.ids.tolist(), False), [built.decode(run, False) for run in runs]
        assert needed <= words(text, "Call|Result|Question"), kind
        assert words(trained, "Answer|Call|Thought") == words(text, "Answer|Call|Thought"), kind
        assert not words(trained, "Question|Result|System|Wrong"), kind
        assert "None" not in "".join(trained), kind
        assert '\\"' not in "".join(trained), kind
        for own in trained:
            # After a tool's result, diffusion_gemma's prompt has no header, so the model must write it.
            assert not HEADER.match(own) or (name == "diffusion_gemma" and tools), kind
            assert own == "Answer1" or own.endswith(tuple(tokenizer.control_tokens)), kind
        assert built.id_to_token(runs[-1][-1]) in (encoder.ending.token, encoder.call_ending, "<EOS>"), kind


def test_gemma_4_renders_the_same_with_its_searches_cut_short():
    template = (FOLDER / "gemma4.jinja").read_text()
    shorter = with_early_exits(template)
    assert shorter.count("break") == template.count("break") + 2
    messages = [
        user("Read it."),
        answer("", 1),
        result(1, "x = 1"),
        answer("Done."),
        user("More."),
        answer("No."),
    ]
    messages[1]["tool_calls"][0]["function"]["arguments"] = {"path": "a.py"}
    own, ours = (
        render_jinja_template([messages], tools=TOOLS, chat_template=one)[0] for one in (template, shorter)
    )
    assert ours == own


def test_a_records_variables_reach_the_template(prepare, tmp_path):
    jinja = (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
        "{% if message.role == 'assistant' and not enable_thinking %}<think></think>{% endif %}"
        "{{ message.content + '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
        "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
    )
    Path("thinking.jinja").write_text(jinja)
    messages = [user("Add."), answer("Done.")]
    records = [
        {"messages": messages, "chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)
    ]
    records.append({"messages": messages, "chat_template_kwargs": {"messages": []}})
    folder = prepare(records, "--template", "thinking.jinja", "--template-arg", "enable_thinking=true")
    assert folder.dropped == {"bad_conversation": 1}
    for number, row in enumerate(folder.kept):
        variables = records[number]["chat_template_kwargs"]
        (expected,), _ = render_jinja_template([messages], chat_template=jinja, **variables)
        assert folder.tokenizer.decode(folder.ids(row), skip_special_tokens=False) == expected
        assert trained(folder, number) == ["Done.<|im_end|>"]
