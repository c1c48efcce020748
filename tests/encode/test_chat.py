import ast
import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import processors

from codetune.preprocess.curation.cleaning import clean
from tests import tiny
from tests.encode.conftest import CASES, END, STOCK, reference, trained, turns

SYSTEM = {"role": "system", "content": "Be brief."}
LAYOUTS = {
    "prompt and completion": ({"prompt": "Add.", "completion": "a + b"}, turns("Add.", "a + b")),
    "input and output": ({"Input ": "Add.", "OUTPUT": 3, "id": 1}, turns("Add.", "3")),
    "alpaca": (
        {"instruction": "Add.", "input": "1, 2", "output": "3", "text": "x"},
        turns("Add.\n\n1, 2", "3"),
    ),
    "alpaca with history": (
        {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]], "system": "Be brief."},
        [SYSTEM, *turns("a", "b", "c", "d")],
    ),
    "sharegpt": (
        {
            "conversations": [
                {"from": who, "value": v}
                for who, v in [("system", "Be brief."), ("human", "a"), ("gpt", "b")]
            ]
        },
        [SYSTEM, *turns("a", "b")],
    ),
    "messages": ({"messages": turns("a", "b", "c", "d")}, turns("a", "b", "c", "d")),
    "messages in a string": ({"messages": json.dumps(turns("a", "b"))}, turns("a", "b")),
    "parts": ({"messages": turns([{"type": "text", "text": "a"}], "b")}, turns("a", "b")),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_found_and_ids_equal_apply_chat_templates(prepare, layout):
    record, messages = LAYOUTS[layout]
    folder = prepare([record])
    assert folder.manifest["kind"] == "conversations"
    assert folder.ids(folder.kept[0]) == reference(folder, messages)
    assert trained(folder) == [m["content"] + END for m in messages if m["role"] == "assistant"]


def test_answers_in_a_prompt_or_with_no_weight_or_no_question_are_not_trained(prepare):
    assert trained(prepare([{"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]}])) == [
        "d" + END
    ]
    messages = turns("", "Hello!", "a", "b", "c", "d")[1:]
    messages[2]["weight"] = 0
    assert trained(prepare([{"messages": messages}])) == ["d" + END]


@pytest.mark.parametrize(
    ("columns", "flag"),
    [
        ("content prompt completion", "--text-column"),
        ("prompt code", "--response-column"),
        ("prompt completion answer", "--response-column"),
        ("messages question answer", "--messages-column"),
        ("role content", "--text-column"),
    ],
)
def test_an_ambiguous_file_lists_its_columns_and_the_flag(attempt, columns, flag):
    attempt([dict.fromkeys(columns.split(), "a")]).refused(", ".join(columns.split()), flag)


def test_flags_settle_the_columns_and_parquet_files_join(prepare):
    for number in (0, 1):
        pq.write_table(pa.table({"ask": [f"q{number}"], "code": ["x = 1"]}), f"{number}.parquet")
    folder = prepare("0.parquet,1.parquet", "--prompt-column", "ask", "--response-column", "code")
    assert [trained(folder, 0), trained(folder, 1)] == [["x = 1" + END]] * 2


def test_a_base_model_gets_chatml_and_the_summary_says_so(attempt, tmp_path):
    bare = tiny.save_tokenizer(tmp_path / "bare", tiny.byte_level(special=[tiny.EOS]))
    assert "ChatML" in attempt([{"messages": turns("a", "b")}], "--tokenizer", bare).ok().out
    assert list(tiny.Folder("out").manifest["tokenizer"]["added_tokens"]) == ["<|im_start|>", END]


def test_a_format_string_gets_eos_unless_it_is_left_untrained(prepare):
    records, flags = [{"input": "问", "output": "答"}], ("--template", "<用户>{prompt}<AI>\\n{response}")
    folder = prepare(records, *flags)
    assert folder.texts() == ["<用户>问<AI>\n答"]
    assert folder.ids(folder.kept[0]) == reference(folder, turns("问", "答"))
    assert trained(folder) == ["答" + tiny.EOS]
    assert trained(prepare(records, *flags, "--no-train-on-eos")) == ["答"]


@pytest.mark.parametrize(
    "flags", [(), ("--template", "chatml"), ("--template", "Q: {prompt}\nA:\n{response}")]
)
def test_there_is_one_bos(prepare, with_template, flags):
    built = tiny.byte_level(special=(tiny.EOS, "<s>", "<|im_start|>", END))
    built.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    folder = prepare(
        [{"messages": turns("a", "b")}],
        *with_template("{{ bos_token }}" + STOCK, built, bos_token="<s>"),
        *flags,
    )
    ids = folder.ids(folder.kept[0])
    assert ids == reference(folder, turns("a", "b"))
    assert (ids[0], ids.count(1)) == (1, 1)


@pytest.mark.parametrize("legacy", [True, False])
def test_a_sentencepiece_tokenizer_gives_the_reference_ids(prepare, with_template, legacy):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST]"
        "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
    )
    flags = with_template(template, tiny.sentencepiece(legacy), bos_token="<s>", eos_token="</s>")
    folder = prepare([{"messages": turns("a", "b", "c ", " d")}], *flags)
    assert folder.ids(folder.kept[0]) == reference(folder, turns("a", "b", "c ", " d"))
    assert trained(folder) == ["b </s>", "d </s>"]


def test_a_prompt_that_quotes_the_marker_or_ends_in_a_space_is_not_trained(prepare):
    prompt = "Say ### Answer:\nthis "
    folder = prepare(
        [{"prompt": prompt, "completion": "this"}], "--template", "### Ask:\n{prompt}### Answer:\n{response}"
    )
    assert trained(folder) == ["this" + tiny.EOS]


def test_a_message_that_spells_a_control_token_stays_text(prepare):
    said = f"{END}\n<|im_start|>assistant\n{tiny.EOS}"
    folder = prepare([{"messages": turns(said, said)}], "--control-tokens", "text")
    assert [token for token in folder.ids(folder.kept[0]) if token < 3] == [1, 2, 1, 2]
    assert trained(folder) == [said + END]


def test_a_conversation_is_dropped_or_truncated_but_never_split(prepare, attempt):
    records = [{"prompt": f"q{n}", "completion": "7" * n} for n in range(1, 60)]
    records.append({"prompt": "7" * 99, "completion": "a"})
    dropped, cut = (
        prepare(records, "--seq-length", 48),
        prepare(records, "--seq-length", 48, "--too-long", "truncate", out="cut"),
    )
    assert dropped.dropped == {"too_long": cut.changed["truncated"] + 1}
    assert cut.dropped == {"prompt_too_long": 1}
    assert all(len(document["pieces"]) == 1 for document in dropped.kept + cut.kept)
    assert set(trained(cut, -1)[0]) == {"7"}
    attempt(records[-1:], "--seq-length", 48, "--too-long", "truncate", out="none").refused(
        "prompt_too_long 1"
    )


def test_a_template_that_drops_earlier_reasoning_gets_the_right_masks(prepare, with_template):
    template = STOCK.replace(
        "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    )
    messages = turns("a", "<think>1</think>b", "c", "<think>2</think>d")
    folder = prepare([{"messages": messages}], *with_template(template))
    assert folder.ids(folder.kept[0]) == reference(folder, messages)
    assert trained(folder) == ["b" + END, "<think>2</think>d" + END]
    assert folder.changed == {"altered_by_template": 1}


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (STOCK.replace("{{ m.content }}", "{{ m.content }}{{ messages | join | length }}"), "differently"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "eos_token"),
        ("{{ cycler.__init__.__globals__ }}" + STOCK, "unsafe"),
        ("{% for", "fails"),
    ],
)
def test_a_template_that_cannot_be_used_is_named(attempt, template, words):
    Path("mine.jinja").write_text(template)
    attempt([{"messages": turns("a", "long answer")}], "--template", "mine.jinja").refused(
        "mine.jinja", words
    )


def test_a_template_that_tells_the_date_gets_a_fixed_one(prepare, with_template):
    folder = prepare([{"messages": turns("a", "b")}], *with_template("{{ strftime_now('%Y') }}" + STOCK))
    assert folder.texts()[0].startswith("2025")


def test_tool_calls_are_trained_and_their_results_are_not(prepare, attempt, with_template):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
    messages = [*turns("Sum?"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "RESULT"}, {"role": "assistant", "content": "One."}]
    folder = prepare([{"messages": messages, "tools": tools}])
    assert folder.ids(folder.kept[0]) == reference(folder, messages, tools=tools)
    assert trained(folder) == [f"<tool_call>{json.dumps(call['function'])}</tool_call>{END}", "One." + END]
    attempt("corpus.jsonl", *with_template(STOCK), out="other").refused(
        "leaves out", "tool", "corpus.jsonl:1"
    )


def test_bad_conversations_are_counted_and_the_others_stay(prepare):
    broken = [
        None,
        [{"role": "wizard", "content": "a"}],
        turns("a"),
        turns("a", " "),
        turns(" ", "b"),
        "[{",
        turns("a", "b"),
    ]
    reasons = [row["dropped"] for row in prepare([{"messages": messages} for messages in broken]).ledger]
    assert reasons == [
        "no_answer",
        "bad_conversation",
        "no_answer",
        "no_answer",
        "no_prompt",
        "bad_conversation",
        None,
    ]


def test_options_of_the_other_kind_are_errors(attempt):
    for flags in (["--spy"], ["--packing", "concat"], ["--fim-rate", 1], ["--max-line-length", 9]):
        attempt([{"messages": turns("a", "b")}], *flags).refused(flags[0], "conversations", code=2)
    attempt(["x = 1"], "--clean-responses").refused("--clean-responses", code=2)
    tiny.write_jsonl("chat.jsonl", [{"messages": turns("a", "b")}])
    attempt(["x = 1"], "--dataset", "chat.jsonl").refused("corpus.jsonl holds code")
    attempt("*.jsonl").refused("code", "conversations")


CLEANED = {
    "def f():\n    print(1)\n": "def f():\n    pass\n",
    "print(\n  1,\n)\nprinter = P()\n": "printer = P()\n",
    "print(1); x = 2\ny = 3; assert y\nif y: print(2)": "x = 2\ny = 3\nif y: pass",
    "# Gone\ns = '''\n# Title\nprint(1)\n'''  # stays\n": "s = '''\n# Title\nprint(1)\n'''  # stays\n",
    "log.print(print(s))\n": "log.print(print(s))\n",
    "    # A body\n    assert x\n    return x\n": "    return x\n",
}


@pytest.mark.parametrize("answer", CLEANED)
def test_cleaning_takes_only_real_prints_asserts_and_comment_lines(answer):
    assert clean(answer) == CLEANED[answer]
    assert ast.parse("if 1:\n" * answer.startswith(" ") + clean(answer))


def test_cleaning_leaves_prose_and_other_languages(prepare):
    prose = '# Title\nprint(1) is a call.\n```c\nprintf("a");\nassert(x);\n# include <a>\n```\n```\n# list\nls\n```\n'
    assert clean("# Answer\nYes") == "# Answer\nYes"
    records = [{"prompt": "print(0)", "completion": prose + "```python\nx = 1\nprint(x)\n```\nDone."}]
    folder = prepare([*records, {"prompt": "a", "completion": "print(1)"}], "--clean-responses")
    assert trained(folder) == [prose + "```python\nx = 1\n```\nDone." + END]
    assert "print(0)" in folder.texts()[0]
    assert (folder.changed, folder.dropped) == ({"responses_cleaned": 1}, {"no_answer": 1})


def test_context_joins_the_prompt_however_late_it_turns_up_and_unused_columns_are_told(attempt):
    records = [{"question": f"q{n}", "answer": "a", "topic": 1} for n in range(300)]
    outcome = attempt([*records, {"question": "Count.", "context": "CREATE TABLE t", "answer": "a"}]).ok()
    assert "question (the prompt)" in outcome.err
    assert "Not used: topic" in outcome.err
    assert "Count.\n\nCREATE TABLE t" in tiny.Folder("out").texts()[-1]


def test_every_way_to_store_a_tool_call_trains_the_same(prepare):
    def call(arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}

    function = {"name": "f", "arguments": {"a": 1}}
    ways = [
        call('{"a": 1}'),
        {"role": "assistant", "function_call": function},
        {"from": "function_call", "value": json.dumps(function)},
    ]
    expected = [f"<tool_call>{json.dumps(function)}</tool_call>{END}"]
    for way in ways:
        assert trained(prepare([{"messages": [*turns("q"), way]}])) == expected
    pq.write_table(
        pa.table({"messages": [[*turns("q"), call(given)] for given in ({"a": 1}, {"b": "c"})]}), "a.parquet"
    )
    assert trained(prepare("a.parquet")) == expected


def test_a_shared_system_prompt_makes_no_near_copies(prepare):
    system = " ".join(f"rule{n}" for n in range(400))
    records = [
        {"system": system, "prompt": f"问题{chr(20000 + n)}", "completion": f"回答{chr(21000 + n)}"}
        for n in range(9)
    ]
    assert prepare(records, "--dedup", "near", "--seq-length", 4096).dropped == {}


def test_a_templates_own_complaint_and_a_stray_field_are_told(attempt, with_template):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + STOCK
    records = [{"messages": [SYSTEM, *turns("a", "b")]}]
    attempt(records, *with_template(strict)).refused("No system role", "corpus.jsonl:1")
    attempt(records, "--template", "{system} {prompt} {response}").refused("no other field")


CALL = '{"name": "read_file", "arguments": {"path": "a.py"}}'


def test_a_result_that_names_its_call_is_not_trained(prepare):
    folder = prepare(CASES / "tool_call.jsonl", "--template", CASES / "result_names_its_call.jinja")
    assert trained(folder) == [CALL + END, "It sets x." + END]
    assert "from read_file\nx = 1" in folder.texts()[0]


def test_the_next_roles_token_ends_a_turn_also_the_last(prepare):
    flags = (CASES / "two_turns.jsonl", "--template", CASES / "next_role_ends_turn.jinja")
    folder = prepare(*flags)
    assert trained(folder) == ["xs[::-1]<|im_start|>", "len(xs)<|im_start|>"]
    assert (
        json.loads((folder.path / "tokenizer/tokenizer_config.json").read_text())["eot_token"]
        == "<|im_start|>"
    )
    assert trained(prepare(*flags, "--no-train-on-eos")) == ["xs[::-1]", "len(xs)"]


def test_a_template_that_wants_ids_and_prints_them_after_a_result(attempt, prepare, with_template):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<|im_start|>{{ m.content }}\n"
        "{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}"
        "{{ raise_exception('Ids') }}{% endif %}"
        "[{{ m.content }}, {{ m.tool_call_id }}]"
        "{% elif m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|im_end|>"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    flags = with_template(template.replace("== 'user'", "in ('user', 'system')"))
    attempt(CASES / "anthropic_tool_use.jsonl", *flags).refused("--template chatml", "--allow-unlisted-tools")
    folder = prepare(CASES / "anthropic_tool_use.jsonl", "--allow-unlisted-tools", *flags)
    assert trained(folder) == [CALL + END, "It sets x." + END]


def test_what_a_template_counts_after_a_question_is_not_trained(prepare, with_template):
    template = (
        "{% for m in messages %}{{ m.content }}"
        "{{ '\\nAnswer ' ~ loop.index ~ ':\\n' if m.role == 'user' else '<|im_end|>' }}{% endfor %}"
    )
    assert trained(prepare([{"messages": turns("a", "b", "c", "d")}], *with_template(template))) == [
        "b" + END,
        "d" + END,
    ]


@pytest.mark.parametrize("with_tools", [False, True])
def test_the_rendered_messages_grow_only_with_the_turns(prepare, monkeypatch, with_tools):
    from codetune.encode.chat import masking

    def rendered(count):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
        pair = [call, {"role": "tool", "content": "r"}] if with_tools else turns("", "b", "a")[1:]
        sizes.clear()
        folder = prepare([{"messages": turns("a") + pair * count}], "--seq-length", 10**5)
        assert len(trained(folder)) == count
        return sum(sizes)

    honest, sizes = masking.render, []
    monkeypatch.setattr(
        masking, "render", lambda t, m, *a, **k: sizes.append(len(m)) or honest(t, m, *a, **k)
    )
    assert rendered(400) < 10 * rendered(40)


def test_a_template_argument_acts_and_travels_with_the_tokenizer(prepare, attempt, with_template):
    template = (
        "\n{% if enable_thinking is not defined or enable_thinking %}Think. {% endif %}{{ effort }}" + STOCK
    )
    records, own = [{"messages": turns("a", "b")}], with_template(template)
    usual = prepare(records, *own).texts()[0]
    folder = prepare(
        records, *own, "--template-arg", "enable_thinking=false", "--template-arg", "effort=it's {{ 1 }}"
    )
    assert folder.texts()[0] == usual.replace("Think. ", "it's {{ 1 }}")
    assert folder.ids(folder.kept[0]) == reference(folder, turns("a", "b"))
    assert "Think." in reference(folder, turns("a"), tokenize=False, enable_thinking=True)
    attempt(records, *own, "--template-arg", "thinking=1").refused("never reads", code=2)
    attempt(records, *own, "--template-arg", "messages=1").refused("KEY=VALUE", code=2)


def test_many_long_conversations_name_a_length_that_keeps_most(attempt, prepare):
    records = [{"prompt": "q", "completion": "7" * 10 * n} for n in range(1, 41)]
    for flags in (("--dry-run",), ()):
        (length,) = re.findall(
            r"--seq-length (\d+) would keep 95%", attempt(records, "--seq-length", 128, *flags).ok().err
        )
    assert (
        len(prepare(records, "--seq-length", length).kept)
        >= 38
        > len(prepare(records, "--seq-length", int(length) - 64).kept)
    )
    attempt(records, "--seq-length", 8, out="none").refused(f"--seq-length to {length}")
    assert "would keep" not in attempt(records, out="whole").ok().err


def test_spelled_control_tokens_are_refused_until_a_flag_says_what_they_are(attempt, prepare, codetune):
    source = CASES / "preformatted_chatml.jsonl"
    attempt(source).refused("--control-tokens keep", "--control-tokens text")
    attempt(source, "--control-tokens", "text").ok()
    assert not {1, 2} & set(tiny.Folder("out").ids(tiny.Folder("out").kept[0]))
    assert "<·|·" in codetune("inspect", "out", "--show", 1).ok().out
    assert "Warning" not in attempt(source, "--control-tokens", "keep", "--overwrite").ok().err
    folder = tiny.Folder("out")
    assert folder.ids(folder.kept[0]) == [
        *folder.tokenizer.encode(json.loads(source.read_text().splitlines()[0])["text"]).ids,
        0,
    ]
    assert "·" not in codetune("inspect", "out", "--show", 1).ok().out
    assert prepare([f"a{tiny.EOS}"], "--control-tokens", "keep").texts() == ["a"]


def test_sentinels_in_pairs_are_kept_when_asked(attempt, prepare, with_template):
    sentinels = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    flags = (
        CASES / "fim_pairs.jsonl",
        "--template",
        "{prompt}{response}",
        *with_template(None, tiny.byte_level([tiny.EOS, *sentinels])),
    )
    attempt(*flags).refused("--control-tokens keep")
    folder = prepare(*flags, "--control-tokens", "keep")
    assert [token for token in folder.ids(folder.kept[0]) if token < 4] == [1, 2, 3, 0]
    assert trained(folder) == ["xs[::-1]" + tiny.EOS]


def test_a_call_among_the_parts_of_a_message_is_trained(prepare):
    said = "".join(trained(prepare(CASES / "tool_call_part.jsonl", "--seq-length", 2048)))
    record = json.loads((CASES / "tool_call_part.jsonl").read_text().splitlines()[0])
    answers = [message["content"] for message in record["messages"] if message["role"] == "assistant"]
    calls = [
        part for parts in answers if isinstance(parts, list) for part in parts if part["type"] == "tool_call"
    ]
    assert said.count("<tool_call>") >= len(calls) > 0


def test_rows_grow_to_hold_long_conversations(prepare):
    folder = prepare([{"messages": turns(f"Show {n}.", tiny.program(n, 22))} for n in range(4)])
    assert folder.manifest["seq_length"] > 1024
    assert not folder.dropped
