"""Models that know a text by heart, asked through OpenAI's client."""

import json
import re
import signal
import subprocess
from pathlib import Path

import openai
import pytest

from tests.conftest import COMMAND
from tests.serve.samples import MESSAGES, PROGRAM, TURNS
from tests.serve.servers import post, serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spy(make_shards, learn):
    return learn(make_shards([PROGRAM], validation_size=None, spy=True))


def test_a_spy_model_goes_on_in_python_from_every_place(spy):
    with serving(spy) as client:
        for cursor in range(len("def to"), len(PROGRAM)):
            if re.fullmatch(r".*\n {2,3}", PROGRAM[:cursor]):  # Taken for the user's whole indentation.
                continue
            reply = client.completions.create(model="any", prompt=PROGRAM[:cursor])
            assert PROGRAM[:cursor] + reply.choices[0].text == PROGRAM
            assert (reply.model, reply.choices[0].finish_reason) == ("any", "stop")


def test_a_stream_has_the_same_text_in_the_users_own_layout(spy):
    text = PROGRAM.replace("    ", "\t").replace("\n", "\r\n")
    cursor = text.index("ize >=")
    with serving(spy) as client:
        asking = {"model": "any", "prompt": text[:cursor], "stream": True}
        *chunks, last = client.completions.create(**asking, stream_options={"include_usage": True})
        pieces = [chunk.choices[0].text for chunk in chunks]
        assert "".join(pieces) == text[cursor:]
        assert len(pieces) > 4
        assert last.usage.completion_tokens > 4
        stopped = client.completions.create(**asking, stop=["return data"])
        assert "".join(chunk.choices[0].text for chunk in stopped) == "ize >= 0:\r\n\t\t"
        cut = client.completions.create(model="any", prompt="def total(", max_tokens=3)
        assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)


def test_a_spy_model_suggests_what_it_is_sure_of_and_nothing_where_a_string_may_be_code(spy):
    with serving(spy) as client:
        sure = post(client, "/infill", input_prefix=PROGRAM[:10], input_suffix="\n")
        doubtful = 'a\n    b\n    """\n\n\ndef f():\n    """Add.'
        assert sure["content"] == PROGRAM[10:].partition("\n")[0] + "\n"
        assert (
            post(client, "/infill", input_prefix=doubtful, input_suffix="\nimport os\n")["tokens_predicted"]
            == 0
        )


def test_the_command_serves_says_once_that_it_has_no_fim_and_ends_at_ctrl_c(spy):
    command = [COMMAND, "serve", "--model", spy.parent, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            for line in process.stderr:
                said += line
                if "Serving" in line:
                    break
            url = re.search(r"http://127.0.0.1:\d+/v1", said)[0]
            client = openai.OpenAI(base_url=url, api_key="none")
            assert [model.id for model in client.models.list()] == [spy.parent.name]
            for _ in range(2):
                reply = client.completions.create(model="x", prompt=PROGRAM[:23], suffix="x = 1\n")
                assert reply.choices[0].text == PROGRAM[23:].partition("\n")[0]
        finally:
            process.send_signal(signal.SIGINT)
        said += process.stderr.read()
    assert (process.returncode, said.count("fill in the middle"), "Traceback" in said) == (0, 1, False)


def test_a_gap_is_filled_however_an_editor_asks(make_shards, learn):
    folder = make_shards(
        ["total = size + 1\n"], validation_size=None, spy=False, fim_rate=1, fim_spm_rate=0, seed=3
    )
    _, prefix, suffix, middle = re.split(r"<fim_\w+>", folder.texts()[0])
    assert all((prefix, suffix, middle))
    final = learn(folder, steps=100)
    with serving(final) as client:  # So few steps do not teach tokens that were added.
        replies = [
            client.completions.create(model="x", prompt=prefix, suffix=text) for text in (f" {suffix}", None)
        ]
        assert replies[0].usage.prompt_tokens == replies[1].usage.prompt_tokens
    with serving(final, suffix=True) as client:
        assert client.completions.create(model="x", prompt=prefix, suffix=suffix).choices[0].text == middle
        filled_in = f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
        assert client.completions.create(model="x", prompt=filled_in).choices[0].text == middle
        reply = post(client, "/infill", input_prefix=prefix[:1], prompt=prefix[1:], input_suffix=suffix)
        assert (reply["content"], reply["stop_type"]) == (middle, "eos")


def test_a_conversation_has_several_turns(codetune, make_shards, learn):
    final = learn(make_shards([{"messages": MESSAGES}], validation_size=None, seq_length=128))
    with serving(final) as client:
        for turn in (1, 3):
            reply = client.chat.completions.create(model="x", messages=MESSAGES[:turn]).choices[0]
            assert (reply.message.content, reply.finish_reason) == (TURNS[turn][1], "stop")
        with client.chat.completions.stream(model="x", messages=MESSAGES[:3]) as stream:
            assert stream.get_final_completion().choices[0].message.content == "total(é)"
    Path("turns.json").write_text(json.dumps(MESSAGES[:2]), encoding="utf-8-sig")
    asking = ("generate", "--model", final, "--messages", "turns.json")
    assert codetune(*asking, "--prompt", "Again.").ok().out == "total(é)\n"
    codetune(*asking).refused("ends with an answer", code=2)
    Path("turns.json").write_text('[{"role": "user", "content": "Add."}, {"role": "user"}]')
    codetune(*asking).refused("turns.json", "turn 2", "content")
