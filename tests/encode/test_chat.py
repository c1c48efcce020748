import ast
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from codetune.preprocess.curation.cleaning import clean
from tests import tiny

STOCK = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END = "<|im_end|>"


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def trained(folder, number=0):
    """Each run of trained tokens, as text."""
    document, runs, before = folder.kept[number], [], False
    for token, is_trained in zip(folder.ids(document), folder.ids(document, "completion_mask"), strict=True):
        if is_trained:
            runs += [[]] * (not before)
            runs[-1] = [*runs[-1], token]
        before = is_trained
    return [folder.tokenizer.decode(run, skip_special_tokens=False) for run in runs]


def reference(folder, messages, **more):
    tokenizer = AutoTokenizer.from_pretrained(folder.path / "tokenizer")
    return tokenizer.apply_chat_template(messages, return_dict=False, **more)


@pytest.fixture
def with_template(tmp_path):
    def make(template, built=None, **config):
        built = built or tiny.byte_level()
        return "--tokenizer", tiny.save_tokenizer(tmp_path / "own", built, chat_template=template, **config)

    return make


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
    folder = prepare([{"messages": turns(said, said)}])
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
    records = [{"question": f"q{n}", "answer": "a", "label": False} for n in range(300)]
    outcome = attempt([*records, {"question": "Count.", "context": "CREATE TABLE t", "answer": "a"}]).ok()
    assert "question (the prompt)" in outcome.err
    assert "Not used: label" in outcome.err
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
