import json
import shutil

from tests import tiny


def test_inspect_answers_from_the_manifest_alone(codetune, shards, own_shards):
    for name in ("train", "validation", "documents", "tokenizer"):
        shutil.rmtree(own_shards / name)
    lines = codetune("inspect", own_shards).ok().out
    assert all(
        words in lines
        for words in ("corpus.jsonl", "Row fill", "74 added", "best-fit", shards.manifest["fingerprint"])
    )
    assert json.loads(codetune("inspect", own_shards, "--json").ok().out) == shards.manifest


def test_show_marks_what_is_trained_with_and_without_colour(codetune, prepare):
    folder = prepare([{"prompt": "Say \x1b[2J", "completion": "é中🙂"}])
    plain = codetune("inspect", folder, "--show", 5).ok().out
    assert "Say \\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦é中🙂<|im_end|>⟧" in plain
    assert "\x1b" not in plain
    assert (
        "assistant\n\x1b[32mé中🙂<|im_end|>\x1b[0m"
        in codetune("inspect", folder, "--show", 1, "--color").ok().out
    )


def test_code_is_shown_as_it_is_stored(codetune, prepare, tmp_path):
    own = tiny.save_tokenizer(tmp_path / "own", tiny.sentencepiece(legacy=True), eos_token="</s>")
    folder = prepare(["a  = b + 'é'\n"], "--no-spy", "--filters", "none", "--tokenizer", own)
    [example] = json.loads(codetune("inspect", folder, "--show", 1, "--json").ok().out)
    assert example["spans"] == [
        {"text": "a", "trained": False},
        {"text": "  = b + 'é'\n</s>", "trained": True},
    ]
