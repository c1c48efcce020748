"""What the server refuses, and what it makes of a backend's answers."""

import itertools
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from tokenizers import Tokenizer

from codetune.inference.generator import Generator
from codetune.inference.remote import RemoteBackend
from codetune.inference.requests import Ending
from codetune.models.files import find_model
from codetune.models.tokenizer import load_tokenizer
from codetune.serve.engine import MOST_WAITING
from codetune.spy.grammar import PLACEHOLDERS
from tests import tiny
from tests.serve.servers import eventually, post, serving


@pytest.fixture(scope="module")
def spy(tmp_path_factory, model):
    """With a backend, no weights are needed."""
    folder = tmp_path_factory.mktemp("spy")
    load_tokenizer(model).with_tokens(list(PLACEHOLDERS), special=False).save(folder)
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    return folder


@pytest.fixture
def client(spy, backend):
    with serving(spy, backend.url) as client:
        yield client


def complete(client, prompt="if a:\n  b", **more):
    return client.completions.create(model="any", prompt=prompt, **more)


def test_the_backend_gets_ids_and_its_spy_becomes_python(client, backend, spy):
    backend.pieces = ["<block_start>", "b", "=1", "<block", "_end>", "c"]
    assert complete(client, temperature=0.5, seed=7).choices[0].text == " = 1\nc\n"
    asked = backend.requests[0]
    assert Tokenizer.from_file(str(spy / "tokenizer.json")).decode(asked["prompt"]) == "<if_stmt>a"
    assert (asked["temperature"], asked["seed"]) == (0.5, 7)


def test_another_language_passes_through_and_ends_before_a_placeholder(client, backend):
    backend.pieces = [";", "\n  return x;", "<block_", "end>", "more"]
    assert complete(client, "int main() {\n  int x = 1;").choices[0].text == "\n  return x;"


def test_a_backend_that_ignores_the_grammar_is_asked_again_with_the_whole_prompt(client, backend, spy):
    backend.pieces = ["=1"]
    assert complete(client).choices[0].text == " = 1\n"
    assert (
        Tokenizer.from_file(str(spy / "tokenizer.json")).decode(backend.requests[1]["prompt"]).endswith(">b")
    )


def test_a_prompt_that_is_too_long_loses_its_start(client, backend, spy):
    complete(client, "".join(f"x{number} = {number}\n" for number in range(5000)) + "if a:\n", max_tokens=56)
    ids = backend.requests[0]["prompt"]
    assert 100 < len(ids) <= 200
    assert "x4999=" in Tokenizer.from_file(str(spy / "tokenizer.json")).decode(ids)


def test_a_backends_failure_is_no_answer(client, backend):
    backend.pieces, backend.reason = ["<block_start>b=1<line_sep>"], None
    with pytest.raises(openai.InternalServerError, match="broke off"):
        complete(client)
    with pytest.raises(openai.APIError, match="broke off"):
        list(complete(client, stream=True))
    backend.status = 500
    with pytest.raises(openai.InternalServerError, match="Out of memory"):
        complete(client, stream=True)


def test_a_backend_with_another_tokenizer_is_refused(codetune, spy, backend):
    backend.detokenized = "Something else"
    codetune("serve", "--model", spy, "--port", 0, "--backend", backend.url).refused(
        "another tokenizer", code=2
    )


def test_a_backend_is_asked_for_the_added_tokens_and_stops_at_a_files_end(model, backend, tmp_path):
    names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    tokenizer = load_tokenizer(model).with_tokens(names, special=False)
    tokenizer.save(tmp_path)
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    RemoteBackend(backend.url, None, Generator(find_model(str(tmp_path)), False)).check()
    with serving(tmp_path, backend.url) as client:
        complete(client, suffix="c")
    assert backend.requests[0]["tokens"][-1] == tokenizer.ids["<|file_sep|>"]
    assert tokenizer.ids["<|file_sep|>"] in backend.requests[1]["stop_token_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_closed_connection_stops_the_backend(client, backend, stream):
    backend.pieces = itertools.chain(["<block_start>"], (time.sleep(0.01) or "b" for _ in itertools.count()))
    if stream:
        with complete(client, stream=True) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            complete(client, timeout=1)
    assert backend.closed.wait(30)


@pytest.mark.slow
def test_the_queue_is_bounded_and_a_closed_connection_gives_up_its_place(spy):
    generator, may_end, calls = Generator(find_model(str(spy)), False), threading.Event(), []

    def stream(request, sampling, on_text):
        calls.append(request)
        while not (on_text("", 1.0) or may_end.wait(0.01)):
            pass
        return Ending(0, False)

    generator.stream = stream
    with serving(spy, generator=generator) as client, ThreadPoolExecutor(MOST_WAITING + 2) as threads:
        with pytest.raises(openai.APITimeoutError):
            complete(client, timeout=1)
        asked = [threads.submit(complete, client) for _ in range(MOST_WAITING + 2)]
        assert eventually(lambda: len(calls) == 2 and any(one.done() for one in asked))
        may_end.set()
        refused = [one.exception() for one in asked if one.exception()]
    assert {type(error) for error in refused} == {openai.RateLimitError}
    assert len(refused) <= 2  # The first may not have left yet.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": "x", "n": 2}, 400, "n:"),
        ({"prompt": "x", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "x", "stop": ["s"] * 65}, 400, "stop: List should have at most 64"),
        ({"prompt": "x", "stop": ["s" * 257]}, 400, "at most 256 characters"),
        ({"prompt": ["x", "y"]}, 400, "at most 1 item"),
        ({"prompt": "x" * 1_000_000}, 413, "1,000,000 bytes"),
    ],
)
def test_a_bad_request_gets_openais_error(client, backend, body, status, words):
    with pytest.raises(openai.APIStatusError) as caught:
        post(client, "/v1/completions", **body)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert words in caught.value.body["message"]
    assert not backend.requests


def test_what_is_not_served_gets_it_too(client):
    with pytest.raises(openai.NotFoundError) as caught:
        client.embeddings.create(model="any", input="x")
    assert caught.value.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hello"}])
    with pytest.raises(openai.BadRequestError, match="Invalid JSON"):
        client.post("/completions", content=b"{", cast_to=object)


def test_only_this_machine_is_served_without_a_key(codetune, client, spy, backend):
    codetune("serve", "--model", spy, "--host", "0.0.0.0").refused("--api-key", code=2)
    with pytest.raises(openai.PermissionDeniedError):
        client.models.list(extra_headers={"Host": "page.example"})
    with serving(spy, backend.url, api_key="secret") as keyed:
        assert keyed.models.retrieve("team/any").id == "team/any"
        with pytest.raises(openai.AuthenticationError):
            complete(keyed.with_options(api_key="guess"))


def test_a_port_that_is_taken_is_named(codetune, spy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        codetune("serve", "--model", spy, "--port", port).refused(port, "--port")


def test_retrieved_code_follows_the_editors_own_within_its_budget(model, backend):
    above = "parcel = pack(order)\nlabel = stamp(parcel)\n"
    tiny.write_tree({"src/best.py": above + "send(label)\n", "src/next.py": "stamp(other)\nkeep(it)\n"})
    tiny.write_tree({"src/last.py": "\n".join(f"unrelated_{n} = [order, {n}]" for n in range(9))})
    with serving(model, backend.url, repo="src", retrieval_tokens=100) as client:
        extra = [{"filename": "open.py", "text": "x = 1\n"}]
        prefix = "import one_thing\nimport another\nimport a_third\n" + above
        post(client, "/infill", input_prefix=prefix, input_suffix="", input_extra=extra, n_predict=8)
    prompt = Tokenizer.from_file(str(model / "tokenizer.json")).decode(backend.requests[0]["prompt"])
    assert re.findall(r"# (\w+)\.py", prompt) == ["open", "next", "best"]
    assert prompt.endswith(prefix.rstrip())


def test_a_repository_without_code_is_refused(codetune, spy):
    Path("empty").mkdir()
    codetune("serve", "--model", spy, "--port", 0, "--repo", "empty").refused("empty", "no code")
    codetune("serve", "--model", spy, "--port", 0, "--repo", "missing").refused("missing", "not a folder")
