"""Each provider's layout gives the tokens of the same conversation in OpenAI's."""

import json
from pathlib import Path

import pandas as pd
import pytest

from tests import tiny
from tests.encode.conftest import CASES, END, STOCK, trained, turns

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FUNCTION = {"name": "read", "description": "Reads.", "parameters": SCHEMA}
CALLS = [{"name": "read", "arguments": {"path": path}} for path in "ab"]
OPENAI = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Look."},
        {
            "role": "assistant",
            "content": "I will.",
            "reasoning_content": "Hm.",
            "tool_calls": [
                {
                    "id": c["arguments"]["path"],
                    "type": "function",
                    "function": {"arguments": json.dumps(c["arguments"]), "name": "read"},
                }
                for c in CALLS
            ],
        },
        {"role": "tool", "tool_call_id": "a", "content": "x"},
        {"role": "tool", "tool_call_id": "b", "content": '{"y": 1}'},
        {"role": "assistant", "content": "Done."},
    ],
}


def text(words, **more):
    return {"text": words, **more}


LAYOUTS = {
    "responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **FUNCTION}],
        "messages": [
            {"type": "message", "role": "user", "content": [text("Look.", type="input_text")]},
            {"type": "reasoning", "summary": [text("Hm.", type="summary_text")]},
            {"type": "message", "role": "assistant", "content": [text("I will.", type="output_text")]},
            *(
                {"type": "function_call", "call_id": p, "name": "read", "arguments": json.dumps({"path": p})}
                for p in "ab"
            ),
            {"type": "function_call_output", "call_id": "a", "output": "x"},
            {"type": "function_call_output", "call_id": "b", "output": '{"y": 1}'},
            {"role": "assistant", "content": "Done."},
        ],
    },
    "anthropic": {
        "system": [text("Be brief.", type="text", cache_control={"type": "ephemeral"})],
        "tools": [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": "Look."},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    text("I will.", type="text"),
                    *({"type": "tool_use", "id": p, "name": "read", "input": {"path": p}} for p in "ab"),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": [text("x", type="text")]},
                    {"type": "tool_result", "tool_use_id": "b", "content": '{"y": 1}'},
                ],
            },
            {"role": "assistant", "content": "Done."},
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [text("Be brief.")]},
        "tools": [
            {
                "functionDeclarations": [
                    FUNCTION | {"parameters": {"type": "OBJECT", "properties": {"path": {"type": "STRING"}}}}
                ]
            }
        ],
        "contents": [
            {"parts": [text("Look.")]},
            {
                "role": "model",
                "parts": [
                    text("Hm.", thought=True),
                    text("I will."),
                    *({"functionCall": {"name": "read", "args": {"path": p}}} for p in "ab"),
                ],
            },
            {
                "role": "user",
                "parts": [
                    {"function_response": {"name": "read", "response": r}}
                    for r in ({"output": "x"}, {"y": 1})
                ],
            },
            {"role": "model", "parts": [text("Done.")]},
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [text("Be brief."), {"cachePoint": {"type": "default"}}],
        "toolConfig": {
            "tools": [
                {"toolSpec": {"name": "read", "description": "Reads.", "inputSchema": {"json": SCHEMA}}}
            ]
        },
        "messages": [
            {"role": "user", "content": [text("Look.")]},
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": text("Hm.")}},
                    text("I will."),
                    *({"toolUse": {"toolUseId": p, "name": "read", "input": {"path": p}}} for p in "ab"),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"toolResult": {"toolUseId": p, "content": [r]}}
                    for p, r in (("a", text("x")), ("b", {"json": {"y": 1}}))
                ],
            },
            {"role": "assistant", "content": [text("Done.")]},
        ],
    },
    "llamafactory": {
        "system": "Be brief.",
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": who, "value": value}
            for who, value in [
                ("human", "Look."),
                ("gpt", "I will."),
                ("function_call", f"<think>\nHm.\n</think>\n{json.dumps(CALLS)}"),
                ("observation", "x"),
                ("observation", {"y": 1}),
                ("gpt", "Done."),
            ]
        ],
    },
    "ms-swift": {
        "tools": json.dumps(OPENAI["tools"]),
        "messages": [
            *OPENAI["messages"][:2],
            {"role": "assistant", "content": "I will.", "reasoning_content": "Hm."},
            *({"role": "tool_call", "content": json.dumps(call)} for call in CALLS),
            *({"role": "tool_response", "content": content} for content in ("x", '{"y": 1}')),
            OPENAI["messages"][-1],
        ],
    },
}
ALL_SHOWN = "{{ tools | tojson }}" + STOCK.replace(
    "{{ m.content }}",
    "{{ m.name }}{{ m.reasoning_content }}{{ m.content }}"
    "{{ (m.tool_calls or []) | map(attribute='function') | list | tojson if m.tool_calls }}",
)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_same_tokens_as_openais(prepare, name):
    Path("all.jinja").write_text(ALL_SHOWN)
    expected = prepare([OPENAI], "--template", "all.jinja", out="expected")
    assert trained(expected) == [f"Hm.I will.{json.dumps(CALLS)}{END}", f"Done.{END}"]
    assert prepare([LAYOUTS[name]], "--template", "all.jinja").rows() == expected.rows()


CALL = '<tool_call>{"name": "%s", "arguments": {"path": "%s"}}</tool_call>'


@pytest.mark.parametrize(
    ("case", "answers"),
    [
        ("anthropic_tool_use.jsonl", ["I will look." + CALL % ("read_file", "a.py"), "It sets x."]),
        ("swift_tool_roles.jsonl", [CALL % ("read_file", "a.py"), "It sets x."]),
        ("gemini_contents.jsonl", ["xs[::-1]"]),
        ("messages_from_pandas.csv", ["xs[::-1]"]),
        ("preference.jsonl", ["sum(xs)"]),
        ("tasks_humaneval_shape.jsonl", ["\n    return 2 * n\n"]),  # One token spans the start.
        ("tasks_mbpp_shape.jsonl", ["def twice(n):\n    return 2 * n"]),
    ],
)
def test_a_reported_file_trains_its_answers(prepare, case, answers):
    folder = prepare(CASES / case)
    assert (trained(folder), folder.dropped) == ([answer + END for answer in answers], {})


def test_an_agents_transcript_is_one_conversation(prepare):
    folder = prepare(CASES / "agent_run.traj", "--seq-length", 2048)
    assert (len(folder.ledger), trained(folder)[0]) == (1, "I will open it." + CALL % ("open", "m.py") + END)


def test_what_pandas_prints_of_arrays_from_parquet_is_read(prepare):
    pd.DataFrame([{"messages": turns("a", "it's\n")}]).to_parquet("a.parquet")
    pd.read_parquet("a.parquet").to_csv("a.csv")
    assert trained(prepare("a.csv")) == ["it's\n" + END]


GOOD, BAD = turns("", "good")[1:], turns("", "bad")[1:]
HISTORY = turns("a", "earlier", "b")
PREFERENCES = {
    "strings": {"prompt": "a", "chosen": "good", "rejected": "bad"},
    "alpaca": {"instruction": "a", "input": "b", "chosen": "good", "rejected": "bad"},
    "explicit prompt": {"prompt": HISTORY, "chosen": GOOD, "rejected": BAD},
    "implicit prompt": {"chosen": HISTORY + GOOD, "rejected": HISTORY + BAD},
    "prompt repeated": {
        "prompt": "a",
        "chosen": turns("a", "good"),
        "rejected": turns("a", "bad"),
        "messages": turns("a", "good"),
    },
    "openai": {"input": {"messages": HISTORY}, "preferred_output": GOOD, "non_preferred_output": BAD},
    "ms-swift": {"messages": turns("a", "good"), "rejected_response": "bad"},
}


@pytest.mark.parametrize("name", PREFERENCES)
@pytest.mark.parametrize("file", ["a.jsonl", "a.csv"])
def test_of_a_preference_only_the_chosen_answer_is_trained(attempt, name, file):
    tiny.write_jsonl("a.jsonl", [PREFERENCES[name]])
    pd.DataFrame([PREFERENCES[name]]).to_csv("a.csv", index=False)
    notes, folder = attempt(file).ok().err, tiny.Folder("out")
    assert trained(folder) == ["good" + END]
    assert "bad" not in folder.texts()[0]
    assert folder.texts()[0].count("user\na") == 1
    assert "only the chosen" in notes or "Not used: rejected_response" in notes


def test_an_answer_that_is_labelled_bad_is_dropped(prepare):
    assert prepare(CASES / "kto_labels.jsonl").dropped == {"undesirable": 1}
    Path("a.csv").write_text("prompt,completion,label\na,good,True\na,bad,False\n")
    alpaca = [{"instruction": "a", "output": text, "kto_tag": text == "good"} for text in ("good", "bad")]
    for folder in (prepare("a.csv"), prepare(alpaca)):
        assert (trained(folder), folder.dropped) == (["good" + END], {"undesirable": 1})


def test_every_flag_on_a_turn_is_honoured(prepare):
    folder = prepare(CASES / "turn_flags.jsonl")
    assert [trained(folder, number) for number in range(4)] == [["sum(xs)" + END]] * 4
    flags = [
        {"training": "false"},
        {"masked": True},
        {"loss_scale": 0},
        {"step_loss_mask": 0},
        {"train_detail": [{"train": False}]},
    ]
    flags += [{"content": [{"type": "text", "value": "wrong", "train": False}]}]
    records = [
        {"messages": [*turns(f"{n}"), {"role": "assistant", "content": "wrong"} | f, *turns("b", "good")]}
        for n, f in enumerate(flags)
    ]
    for off in (True, False):
        records.append(
            {
                "messages": [
                    m | {"mask": off == (m["content"] != "good")}
                    for m in turns(str(off), "wrong", "b", "good")
                ]
            }
        )
    folder = prepare(records)
    assert [trained(folder, number) for number in range(len(records))] == [["good" + END]] * len(records)


@pytest.mark.parametrize(
    ("record", "reason", "words"),
    [
        ({"messages": [{"role": "wizard", "content": "a"}]}, "bad_conversation", "role 'wizard'"),
        ({"messages": turns([{"type": "hologram"}], "b")}, "bad_conversation", "part 'hologram'"),
        ({"messages": [{"who": "user", "said": "a"}]}, "bad_conversation", "key 'role'"),
        (
            {"messages": turns("a", [text("b", type="text", train=False), text("c", type="text")])},
            "bad_conversation",
            "a part of a turn",
        ),
        ({"messages": turns([{"type": "image_url", "image_url": {}}], "b")}, "media", "image_url"),
        ({"contents": [{"role": "user", "parts": [{"inlineData": {}}]}]}, "media", "inlineData"),
        (json.loads((CASES / "picture_column.jsonl").read_text()), "media", "images"),
        ({"messages": turns("a", "b"), "video": "a.mp4"}, "media", "videos"),
    ],
)
def test_a_refusal_names_the_role_part_or_key(attempt, record, reason, words):
    attempt([record]).refused(reason, words, "corpus.jsonl:1")


def test_results_without_ids_answer_the_calls_of_their_names(prepare):
    calls = [{"id": name * 9, "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "name": name, "content": f"from {name}"} for name in "ba"]
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": calls}, *results]
    Path("ids.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.tool_call_id }} {{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (rendered,) = prepare([{"messages": [*messages, *GOOD]}], "--template", "ids.jinja").texts()
    assert "bbbbbbbbb from b" in rendered
    assert "aaaaaaaaa from a" in rendered


def test_an_empty_list_of_pictures_or_a_containers_image_is_no_picture(prepare):
    assert not prepare([{"messages": turns("a", "b"), "images": []}]).dropped
    assert not prepare([{"messages": turns("a", "b"), "image": "team/tests:latest"}]).dropped


def test_a_pattern_joins_columns_into_one_prompt(prepare, attempt):
    flags = ("--prompt-column", "{old_contents}\\n# {subject}", "--response-column", "new_contents")
    pd.read_json(CASES / "commits.jsonl", lines=True, dtype=False).to_parquet("a.parquet")
    for source in (CASES / "commits.jsonl", "a.parquet"):
        folder = prepare(source, *flags)
        assert "user\ndef f(xs):\n    pass\n\n# Reverse a list.<|im_end|>" in folder.texts()[0]
        assert trained(folder) == ["def f(xs):\n    return xs[::-1]\n" + END]
    attempt("a.parquet", *flags, "--prompt-column", "{old} x").refused("no column 'old'")


QUOTED = json.dumps(turns("a", "b"))
SCORED = [
    {"score": n, "completion": {"role": "model", "parts": [text(said)]}}
    for n, said in enumerate(["bad", "good"])
]
CANDIDATES = [
    {"content": [text(said)], "preferenceLabel": label}
    for said, label in [("bad", "non-preferred"), ("good", "preferred")]
]
DETAIL = {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": True}]}


@pytest.mark.parametrize(
    ("record", "answers"),
    [
        ({"prompt": "a", "response": QUOTED}, [QUOTED]),
        ({"prompt": QUOTED, "response": "good"}, ["good"]),
        ({"instruction": "a", "output": "good", "label": 0}, ["good"]),
        ({"question": "a", "answer": "bad", "label": False}, []),
        ({"prompt": "a", "completion": "bad", "label": -1}, []),
        ({"messages": HISTORY, "response": "good"}, ["earlier", "good"]),
        ({"messages": turns("a", "good"), "response": "good"}, ["good"]),
        ({"messages": HISTORY, "chosen": "good"}, ["earlier", "good"]),
        ({"messages": HISTORY, "chosen": None, "rejected": "bad"}, []),
        ({"messages": HISTORY + GOOD, "rejected_response": "bad"}, ["good"]),
        ({"contents": HISTORY, "completions": SCORED}, ["good"]),
        ({"messages": [*HISTORY, {"role": "assistant", "candidates": CANDIDATES}]}, ["good"]),
        (
            {"chosen": "\n\nHuman: a\n\nAssistant: good", "rejected": "\n\nHuman: a\n\nAssistant: bad"},
            ["good"],
        ),
        ({"prompt": HISTORY[:1], "chosen": GOOD + turns("b", "more"), "rejected": BAD}, ["good", "more"]),
        ({"messages": [HISTORY[0], GOOD[0] | DETAIL]}, []),
        ({"messages": [HISTORY[0], GOOD[0] | {"train_detail": DETAIL["train_detail"] * 2}]}, []),
        ({"prompt": "a", "response": "bad", "image": "https://host/1"}, []),
    ],
)
def test_what_a_record_trains(prepare, record, answers):
    plain = {key: value for key, value in record.items() if key not in ("label", "image")}
    filler = {"messages": turns("z", "z")} if "messages" in record else dict.fromkeys(plain, "z")
    folder = prepare([record, filler] if not answers else [record], "--validation-fraction", 0)
    assert [run for run in trained(folder) if run != "z" + END] == [answer + END for answer in answers]
