"""llama.cpp, Ollama and transformers 4 predict what codetune does, for a FIM, a chat and a SPy model.

Each is a tiny Llama with SmolLM2's tokenizer and RoPE base. The text that it knows by heart shows templates and stop
tokens. A prompt that it never saw shows the tokenizer and the config, in the log-probabilities of the next token.
"""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from codetune.completion.code import Code
from codetune.completion.prompts import Prompter
from codetune.inference.generator import Generator
from codetune.inference.remote import RemoteBackend
from codetune.models.files import find_model
from codetune.spy import encode
from codetune.train.export.modelfile import LLAMA_3_SPLIT
from tests import tiny
from tests.interop.runtimes import (
    TOOLS,
    ask,
    in_transformers_4,
    llama_server,
    ollama,
)
from tests.serve.samples import MESSAGES, PROGRAM
from tests.serve.servers import post, serving

UNSEEN = tiny.program(7, functions=3) + "\nsizes = [\n    1024,  # It'S é.\n\t  20 ]\nx1 =="
SHAPE = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
    "max_position_embeddings": 512,
}
OLLAMA = {
    "model": "tuned",
    "stream": False,
    "options": {"temperature": 0, "num_predict": 64, "num_thread": 1},
}
CLOSE = 0.1  # llama.cpp and Ollama round weights and attention's cache to 16 bits.


class Case(NamedTuple):
    final: Path
    asked: dict  # As an editor sends it.
    raw: str | list  # As the model reads it.
    answer: str  # As the model writes it.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 100_000.0}
    return str(
        tiny.save_model(tmp_path_factory.mktemp("base"), TOOLS / "tokenizer", rope_parameters=rope, **SHAPE)
    )


@pytest.fixture(scope="module", params=["fim", "chat", "spy"])
def case(request, base, make_shards, learn):
    settings = {"model": base, "validation_size": None, "seq_length": 128}
    if request.param == "chat":
        folder = make_shards([{"messages": MESSAGES}], **settings)
        asked, raw, answer = {"messages": MESSAGES[:3]}, MESSAGES[:3], MESSAGES[3]["content"]
    elif request.param == "fim":
        folder = make_shards([PROGRAM], spy=False, fim_rate=1, fim_spm_rate=0, seed=1, **settings)
        _, prefix, suffix, answer = re.split(r"<fim_\w+>", folder.texts()[0])
        asked, raw = {"prompt": prefix, "suffix": suffix}, folder.texts()[0].removesuffix(answer)
    else:
        folder, raw = make_shards([PROGRAM], spy=True, **settings), "<def_stmt>total data"
        asked, answer = {"prompt": raw}, encode(PROGRAM).removeprefix(raw)
    assert len(answer) > 5
    assert all(asked.values())
    return Case(learn(folder, steps=80, batch_size=1, global_batch=1), asked, raw, answer)


@pytest.fixture(scope="module")
def ours(case):
    """The ids of the known and the unseen prompt, and the likeliest log-probabilities after the second."""
    generator = Generator(find_model(str(case.final)), False)
    if "messages" in case.asked:
        known = Prompter(generator).chat(case.raw).request.ids
    elif "suffix" in case.asked:
        known = Prompter(generator).code(Code(*case.asked.values())).request.ids
    else:
        known = generator.encoder.encode([case.raw])[0].tolist()
    return known, *after_unseen(generator)


def after_unseen(generator):
    ids = [*generator.encoder.bos, *generator.encoder.encode([UNSEEN])[0].tolist()]
    with torch.no_grad():
        scores = generator.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    return ids, pytest.approx(scores.topk(5).values.tolist(), abs=CLOSE)


def test_transformers_4(case, ours):
    older = Path(shutil.copytree(case.final, "without-older-keys"))
    config = json.loads((older / "config.json").read_text())
    del config["rope_theta"]
    (older / "config.json").write_text(json.dumps(config))
    known, unseen, wrong = in_transformers_4(
        (case.final, case.raw, 64), (case.final, UNSEEN), (older, UNSEEN)
    )
    assert (known["ids"], unseen["ids"], unseen["logprobs"]) == ours
    assert known["text"] == case.answer
    assert wrong["logprobs"] != ours[2], "The comparison must show a lost RoPE base."


def test_llama_cpp(case, ours):
    with llama_server(case.final) as url:
        greedy = {"temperature": 0, "n_predict": 64}
        if "messages" in case.asked:
            reply = ask(f"{url}/v1/chat/completions", **case.asked, **greedy)
            text, count = reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]
        else:
            reply = ask(f"{url}/completion", prompt=case.raw, **greedy)
            text, count = reply["content"], reply["tokens_evaluated"]
        assert (text, count) == (case.answer, len(ours[0]))
        if "suffix" in case.asked:
            gap = {"input_prefix": case.asked["prompt"], "input_suffix": case.asked["suffix"]}
            assert ask(f"{url}/infill", **gap, **greedy)["content"] == case.answer
        assert ask(f"{url}/tokenize", content=UNSEEN, add_special=True)["tokens"] == ours[1]
        reply = ask(f"{url}/completion", prompt=UNSEEN, temperature=0, n_predict=1, n_probs=5)
        assert [one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]] == ours[2]


def test_llama_cpp_cuts_text_as_a_sentencepiece_model_does(make_shards, learn, tmp_path):
    """final/ has no tokenizer.model."""
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    saved = tiny.save_tokenizer(tmp_path / "tokenizer", tiny.sentencepiece(legacy=True), **names)
    base = tiny.save_model(tmp_path / "base", saved, **SHAPE, bos_token_id=1, eos_token_id=2)
    final = learn(make_shards([PROGRAM], model=str(base), validation_size=None), steps=2)
    with llama_server(final) as url:
        found = ask(f"{url}/tokenize", content=UNSEEN, add_special=True)["tokens"]
    assert found == after_unseen(Generator(find_model(str(final)), False))[0]


def assert_same_in_ollama(url, ids, logprobs):
    reply = ask(f"{url}/api/generate", prompt=UNSEEN, raw=True, logprobs=True, top_logprobs=5, **OLLAMA)
    assert reply["prompt_eval_count"] == len(ids)
    assert [one["logprob"] for one in reply["logprobs"][0]["top_logprobs"]] == logprobs


def test_ollama(case, ours, tmp_path):
    with ollama(case.final, tmp_path) as url:
        reply = ask(f"{url}/api/{'chat' if 'messages' in case.asked else 'generate'}", **case.asked, **OLLAMA)
        text = reply["message"]["content"] if "messages" in case.asked else reply["response"]
        assert (text, reply["prompt_eval_count"]) == (case.answer, len(ours[0]))
        assert_same_in_ollama(url, *ours[1:])


def test_ollama_imports_the_folder_of_a_llama_3(make_shards, learn, tmp_path):
    """With that family's rules for cutting text, its BOS and its RoPE, and with an adapter in the folder."""
    tokenizer = Tokenizer.from_file(str(TOOLS / "tokenizer/tokenizer.json"))
    steps = [Split(Regex(LLAMA_3_SPLIT), "isolated"), ByteLevel(add_prefix_space=False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.model.ignore_merges = Sequence(steps), True
    saved = tiny.save_tokenizer(
        tmp_path / "tokenizer", tokenizer, bos_token="<|im_start|>", add_bos_token=True
    )
    rope = {"rope_type": "llama3", "rope_theta": 500_000.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    shape = SHAPE | {"max_position_embeddings": 131_072, "bos_token_id": 1}
    base = tiny.save_model(tmp_path / "base", saved, rope_parameters=rope, **shape)
    final = learn(make_shards([PROGRAM], model=str(base), validation_size=None), steps=2, lora_rank=2)
    with ollama(final, tmp_path) as url:
        assert_same_in_ollama(url, *after_unseen(Generator(find_model(str(final)), False)))
    assert not (final / "model.gguf").exists()


def test_serve_answers_the_same_with_llama_cpp_behind_it(case):
    def answers(client):
        if "messages" in case.asked:
            return [client.chat.completions.create(model="x", **case.asked).choices[0].message.content]
        if "suffix" in case.asked:
            return [client.completions.create(model="x", **case.asked).choices[0].text]
        prefixes = [PROGRAM[:cursor] for cursor in range(len("def to"), len(PROGRAM))]
        return [
            post(client, "/infill", input_prefix=prefix, input_suffix="")["content"] for prefix in prefixes
        ]

    # The model has learned too little FIM to be shown the suffix unasked.
    suffix = True if "suffix" in case.asked else None
    with serving(case.final, suffix=suffix) as client:
        own = answers(client)
    if "messages" in case.asked:
        assert own[0] == case.answer
    elif "suffix" in case.asked:  # A completion inside a line ends with that line.
        assert own[0] == case.answer.partition("\n")[0]
    else:
        assert own[0] == "tal(data, size):\n"
    with llama_server(case.final) as url, serving(case.final, url, suffix=suffix) as client:
        assert answers(client) == own
        RemoteBackend(url, None, Generator(find_model(str(case.final)), False)).check()
