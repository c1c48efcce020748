import json
from pathlib import Path

from tokenizers import Tokenizer

from codetune.spy import encode
from tests import tiny
from tests.conftest import run_process


def test_encode_and_decode_work_in_a_pipe():
    spy = run_process("spy", "encode", input="if a:\n  b=1\n").ok().out
    assert spy == "<if_stmt>a<block_start>b=1<block_end>"
    assert run_process("spy", "decode", input=spy + "\n").ok().out == "if a:\n    b = 1\n"


def test_a_file_keeps_the_encoding_that_it_declares(codetune):
    source = "# coding: latin-1\nname = 'café'\n".encode("latin-1")
    Path("a.py").write_bytes(source)
    codetune("spy", "encode", "a.py", "-o", "a.spy").ok()
    codetune("spy", "decode", "a.spy", "-o", "b.py").ok()
    assert Path("b.py").read_bytes() == source


def test_bad_input_is_named_with_its_position(codetune):
    Path("a.py").write_text("x = 1\ny = )\n")
    codetune("spy", "encode", "a.py").refused("a.py", "line 2")
    Path("a.spy").write_text("<if_stmt>a<block_start>b")
    codetune("spy", "decode", "a.spy").refused("a.spy", "inside a block")
    lenient = codetune("spy", "decode", "a.spy", "--lenient").ok()
    assert lenient.out == "if a:\n    b\n"
    assert "Incomplete" in lenient.err


def test_stats_equal_the_tokenizers_own_counts(codetune, tokenizer, shards):
    texts = [tiny.program(number) for number in range(5)]
    tiny.write_jsonl("a.jsonl", texts)
    [stats] = json.loads(codetune("spy", "stats", "a.jsonl", "--tokenizer", tokenizer, "--json").ok().out)
    plain = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    assert stats["python_tokens"] == sum(len(plain.encode(text)) for text in texts)
    assert stats["spy_tokens"] == sum(len(shards.tokenizer.encode(encode(text))) for text in texts)
