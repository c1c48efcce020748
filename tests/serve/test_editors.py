"""Requests as llama.vim, llama.vscode and Zed build them."""

import itertools
import json
import logging
import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from codetune.completion.code import Code
from codetune.completion.language import is_surely_python
from codetune.completion.prompts import Prompter
from codetune.inference.generator import Generator
from codetune.inference.requests import Ending
from codetune.models.files import find_model
from codetune.models.tokenizer import load_tokenizer
from tests import tiny
from tests.serve import clients
from tests.serve.servers import eventually, post, serving

CASES = Path(__file__).parents[1] / "cases"
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
MORE = "\n\n\ndef other():\n    return 1\n"


@pytest.fixture(scope="module")
def fim(tmp_path_factory, model):
    """With a backend, no weights are needed."""
    folder = tmp_path_factory.mktemp("fim")
    load_tokenizer(model).with_tokens(FIM, special=True).save(folder)
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2176}))
    return folder


@pytest.fixture
def client(fim, backend):
    with serving(fim, backend.url) as client:
        yield client


def read_by(backend, folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).decode(backend.requests[-1]["prompt"], False)


def case(name):
    return json.loads((CASES / name).read_text())


def test_the_limits_of_time_and_indentation_hold(client, backend):
    backend.pieces = ["w * h", MORE]
    reply = post(client, "/infill", **case("serve_infill_limits.json"))
    assert (reply["content"], reply["stop_type"]) == ("w * h\n", "eos")

    asking = {"input_prefix": "def f():\n", "prompt": "    ", "input_suffix": "\n"}
    backend.pieces = (time.sleep(0.1) or f"x{number} = 1\n    " for number in itertools.count())
    assert post(client, "/infill", **asking, t_max_predict_ms=1)["content"].count("\n") <= 2
    backend.pieces = ["a\n", "      b\n", "    c\n"]
    assert post(client, "/infill", **asking, n_indent=6)["content"] == "a\n      b\n"


def test_a_template_with_a_line_break_after_it_is_the_models_own(client, backend, fim):
    prompt = case("serve_qwen_newline.json")["prompt"]
    backend.pieces = ["w * h", MORE]
    assert post(client, "/v1/completions", prompt=prompt)["choices"][0]["text"] == "w * h"
    ids = Tokenizer.from_file(str(fim / "tokenizer.json")).encode(prompt.removesuffix("\n")).ids
    assert backend.requests[0]["prompt"] == ids
    assert backend.requests[0]["cache_prompt"]


@pytest.mark.slow
@pytest.mark.parametrize("editor", clients.EDITORS)
def test_each_editor_gets_its_line_and_what_its_status_shows(client, backend, fim, editor):
    backend.pieces = ["w * h", MORE]
    url = str(client.base_url).removesuffix("/v1/")
    assert clients.EDITORS[editor](url, "def area(w, h):\n    return ", "\nprint(1)\n") == "w * h"
    assert re.search(
        r"<\|fim_prefix\|>def area.*<\|fim_suffix\|>\nprint\(1\)\n<\|fim_middle\|>",
        read_by(backend, fim),
        re.S,
    )


def test_other_files_give_way_before_the_text_at_the_cursor(client, backend, fim):
    chunks = [{"filename": f"m{number}.py", "text": tiny.program(number, 4)} for number in range(16)]
    prefix, suffix = tiny.program(20, 3), tiny.program(21, 1)
    post(client, "/infill", input_prefix=prefix, input_suffix=suffix, input_extra=chunks, n_predict=128)
    prompt = read_by(backend, fim)
    assert prefix in prompt
    assert suffix in prompt
    assert (chunks[-1]["text"] in prompt, "m0.py" in prompt) == (True, False)
    assert len(backend.requests[0]["prompt"]) <= 2048


@pytest.mark.parametrize("count", [0, 64, 256])
def test_many_small_files_and_a_long_suffix_leave_the_prefix_whole(fim, count):
    prompter = Prompter(Generator(find_model(str(fim)), False))
    others = [(f"src/some/deep/package/module_{number}.py", "x = 1\n") for number in range(count)]
    prefix = tiny.program(1, 4)
    ids = prompter.code(Code(prefix, tiny.program(2, 40), others), 2048).request.ids
    assert prefix in prompter.generator.text_of(ids)
    assert 0.8 * 2048 < len(ids) <= 2048


def test_typing_leaves_a_long_suffix_in_the_cache(client, backend):
    prompts = []
    for typed in ("    tot", "    total = si"):
        backend.pieces = [typed]
        clients.EDITORS["Zed, qwen"](
            str(client.base_url).removesuffix("/v1/"), f"def f():\n{typed}", tiny.program(2, 4)
        )
        prompts.append(backend.requests[-1]["prompt"])
    assert prompts[1][: len(prompts[0]) - 3] == prompts[0][:-3]


def test_typing_leaves_the_start_of_a_long_prompt_alone(fim):
    prompter = Prompter(Generator(find_model(str(fim)), False))
    text = "".join(tiny.program(number, 4) for number in range(8))
    others = [("a.py", tiny.program(30, 2))]
    prompts = [
        prompter.code(Code(text[:cursor], "\nrest = 1\n", others), 1500).request.ids
        for cursor in range(len(text) - 600, len(text), 3)
    ]
    assert all(1000 < len(ids) <= 1500 for ids in prompts)
    moves = sum(before[:1000] != after[:1000] for before, after in itertools.pairwise(prompts))
    assert moves <= 3


def test_warming_writes_nothing(client, backend, fim):
    warming = {"messages": [{"role": "user", "content": "Hello"}], "n_predict": 0}
    assert post(client, "/v1/chat/completions", **warming)["choices"][0]["message"]["content"] == ""
    assert not backend.requests
    extra = [{"filename": "a.py", "text": "x = 1\n"}]
    assert (
        post(client, "/infill", input_prefix="", input_suffix="", input_extra=extra, n_predict=128)["content"]
        == ""
    )
    assert (backend.requests[0]["max_tokens"], "x = 1" in read_by(backend, fim)) == (1, True)


def test_a_full_ring_is_read_ahead_as_the_next_request_needs_it(client, backend):
    ring = [{"filename": f"m{number}.py", "text": tiny.program(number, 1)} for number in range(17)]
    asking = {"input_prefix": tiny.program(20, 3), "input_suffix": "\n", "n_predict": 128}
    post(client, "/infill", **asking, input_extra=ring[:16])
    post(client, "/infill", input_prefix="", input_suffix="", input_extra=ring[1:], n_predict=0)
    post(client, "/infill", **asking, input_extra=ring[1:])
    before, ahead, after = (backend.requests[number]["prompt"] for number in (0, -2, -1))
    assert before != after == ahead


def llama_servers(text, chance):
    return text, {"content": [{"token": text, "logprob": math.log(chance), "top_logprobs": []}]}


def vllms(text, chance):
    return text, {"tokens": [text], "token_logprobs": [math.log(chance)], "top_logprobs": [{}]}


@pytest.mark.slow
@pytest.mark.parametrize("piece", [llama_servers, vllms])
@pytest.mark.parametrize(("least", "wanted"), [(0, "width * height\n"), (0.5, "width *"), (0.95, "width")])
def test_a_backends_chances_end_a_suggestion(fim, backend, piece, least, wanted):
    backend.pieces = [piece("width", 0.9), piece(" *", 0.6), piece(" height", 0.9), piece("\n", 1)]
    with serving(fim, backend.url, min_confidence=least) as client:
        assert post(client, "/infill", input_prefix="area = ", input_suffix="\n")["content"] == wanted


def test_a_slow_stream_comes_in_whole_lines(client, backend):
    backend.pieces = ["first", "()", "\n    sec", "ond", "()\n", "x"]
    chunks = client.completions.create(model="x", prompt="def f():\n    ", suffix="\n", stream=True)
    assert [text for chunk in chunks if (text := chunk.choices[0].text)] == ["first()\n    second()"]


@pytest.mark.parametrize(
    ("name", "route", "written", "wanted"),
    [
        ("serve_closed_bracket.json", "/infill", "width, height))\nmore", "width, height"),
        (
            "serve_rust_lifetime.json",
            "/v1/completions",
            "&'a str {\n        &self.text\n    }\n}\n",
            "&'a str {",
        ),
    ],
)
def test_a_suggestion_fits_its_line(client, backend, name, route, written, wanted):
    backend.pieces = list(written)
    reply = post(client, route, **case(name))
    assert (reply["content"] if route == "/infill" else reply["choices"][0]["text"]) == wanted


def test_half_an_emoji_is_dropped(client, backend, fim):
    for half in (b"\\ude00", b"\x98\x80"):
        body = b'{"input_prefix": "' + half + b'a \\ud83d\\ude00", "input_suffix": "b\\ud83d"}'
        client.post(str(client.base_url).replace("/v1/", "/infill"), content=body, cast_to=object)
        assert read_by(backend, fim) == "<|fim_prefix|>a 😀<|fim_suffix|>b<|fim_middle|>"


def test_vllm_is_held_to_the_same_start_as_llama_server(client, backend):
    post(client, "/v1/completions", prompt="x = f(a)[(")
    pattern = backend.requests[0]["structured_outputs"]["regex"]
    start = re.search(r'"(.*?)"', backend.requests[0]["grammar"])[1].encode().decode("unicode_escape")
    assert re.fullmatch(pattern, start + "1)\n]")
    assert not re.fullmatch(pattern, "1)\n]")


def test_health_needs_no_key_and_each_request_is_logged(fim, backend, caplog, monkeypatch):
    with serving(fim, backend.url, api_key="secret") as client, caplog.at_level("INFO", "codetune.serve.app"):
        monkeypatch.setattr(logging.getLogger("codetune"), "propagate", True)
        health = str(client.base_url).replace("/v1/", "/health")
        assert client.with_options(api_key="guess").get(health, cast_to=object) == {"status": "ok"}
        post(client, "/infill", input_prefix="private = ", input_suffix="")
    (line,) = {record.getMessage() for record in caplog.records if record.name == "codetune.serve.app"}
    assert ("/infill" in line, "private" in line) == (True, False)


def test_a_newer_request_replaces_the_same_editors_waiting_one(fim):
    generator, may_end, asked = Generator(find_model(str(fim)), False), threading.Event(), []

    def stream(request, sampling, on_text):
        asked.append(generator.text_after(request.ids))
        may_end.wait(30)
        on_text("one", 1.0)
        return Ending(1, True)

    generator.stream = stream
    with serving(fim, generator=generator) as client, ThreadPoolExecutor(4) as threads:

        def ask(prefix, editor):
            named = client.with_options(default_headers={"User-Agent": editor})
            return threads.submit(post, named, "/infill", input_prefix=prefix, input_suffix="")

        running = ask("a", "vim")
        assert eventually(lambda: asked)
        waiting, other = ask("ab", "vim"), ask("x", "zed")
        time.sleep(0.5)
        newest = ask("abc", "vim")
        assert waiting.result(30)["content"] == ""
        may_end.set()
        assert [future.result()["content"] for future in (running, other, newest)] == ["one"] * 3
    assert sorted(asked) == ["a", "abc", "x"]


@pytest.mark.parametrize(
    ("text", "path", "is_python"),
    [
        ('{\n  "name": "a",\n  "import": true,\n  ', None, False),
        ("jobs:\n  test:\n    if: always()\n    with:\n      ", None, False),
        ('[project]\nname = "a"\nversion = ', None, False),
        ("a {\n  color: red;\n  ", None, False),
        ("run: |\n  import os\n  ", "ci.yml", False),
        ('name = "a"\nversion = ', "about.py", True),
        ("run: |\n  import os\n  ", None, False),
        ("def foo(x)\n  print(x)\n", None, False),
        ("import Foundation\nself.x = ", None, False),
        ("for item in items:\n    ", None, True),
        ("import os\n", "bin/tool", True),
    ],
)
def test_only_what_is_surely_python_becomes_spy(text, path, is_python):
    assert is_surely_python(Code(text, path=path)) == is_python
