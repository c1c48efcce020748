import re

import pytest
from transformers import AutoTokenizer

from tests import tiny

TEXTS = [tiny.program(n) + f"name = 'é中🙂 <fim_middle> {n}'\n" for n in range(40)]
FLAGS = ("--no-spy", "--seq-length", 96, "--control-tokens", "text")


def restored(folder, document, sentinels):
    """The document's text, and the order of each of its examples."""
    prefix, suffix, middle = map(folder.tokenizer.token_to_id, sentinels)
    text, orders = "", []
    opening = folder.tokenizer.encode("a", add_special_tokens=False).ids
    for ids in folder.pieces(document):
        assert [ids.count(token) for token in (prefix, suffix, middle)] == [1, 1, 1]
        assert ids[0] == prefix
        second, third = ids.index(suffix), ids.index(middle)
        parts = (ids[1:second], ids[third + 1 : -1], ids[second + 1 : third])
        text += "".join(folder.tokenizer.decode(opening + part)[1:] for part in parts)
        orders.append("SPM" if second == 1 else "PSM")
    return text, orders


@pytest.mark.parametrize("spelling", ["<fim_{}>", "<fim-{}>", "<|fim_{}|>", "added", "sentencepiece"])
def test_each_example_lies_whole_in_a_row_and_nothing_is_lost(prepare, tmp_path, spelling):
    sentinels = [
        (spelling if "{" in spelling else "<fim_{}>").format(part) for part in ("prefix", "suffix", "middle")
    ]
    if spelling == "sentencepiece":
        own = tiny.save_tokenizer(tmp_path / "own", tiny.sentencepiece(legacy=True), eos_token="</s>")
    else:
        own = tiny.save_tokenizer(
            tmp_path / "own", tiny.byte_level([tiny.EOS, *sentinels * ("{" in spelling)])
        )
    folder = prepare(TEXTS, *FLAGS, "--fim-rate", 1, "--tokenizer", own)
    texts, orders = zip(*(restored(folder, document, sentinels) for document in folder.kept), strict=True)
    assert list(texts) == TEXTS
    assert {order for own in orders for order in own} == {"PSM", "SPM"}
    assert list(folder.manifest["tokenizer"]["added_tokens"]) == sentinels * ("{" not in spelling)
    loaded = AutoTokenizer.from_pretrained(folder.path / "tokenizer")
    assert loaded.encode("".join(sentinels)) == [folder.tokenizer.token_to_id(name) for name in sentinels]


def test_the_rate_is_a_share_of_the_documents(prepare, attempt):
    folder = prepare(TEXTS, *FLAGS, "--fim-rate", 0.5)
    plain = [text for text in folder.texts() if not re.match("<fim_prefix>", text)]
    assert 10 < folder.changed["fim"] == len(TEXTS) - len(plain) < 30
    assert set(plain) < set(TEXTS)
    assert prepare(TEXTS, *FLAGS[1:], "--fim-rate", 0.5, out="alone").rows() == folder.rows()
    attempt(TEXTS, "--fim-rate", 0.5, "--spy").refused("--no-spy", code=2)


@pytest.mark.parametrize(
    ("tokens", "layout"),
    [
        (
            ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"],
            r"<s><\|fim_prefix\|>(?P<a>.*)<\|fim_suffix\|>(?P<c>.*)<\|fim_middle\|>(?P<b>.*)</s>",
        ),
        (
            ["<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"],
            "<s><｜fim.begin｜>(?P<a>.*)<｜fim.hole｜>(?P<c>.*)<｜fim.end｜>(?P<b>.*)</s>",
        ),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], r"<s>\[SUFFIX\](?P<c>.*)\[PREFIX\] (?P<a>.*)(?P<b>)</s>"),
        (
            ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"],
            "<s> <PRE>(?: (?P<a>.+))? <SUF>(?P<c>.*) <MID>(?P<b>.*) <EOT>",
        ),
    ],
)
def test_a_model_gets_its_own_format(prepare, tmp_path, tokens, layout):
    built = tiny.sentencepiece(legacy=False)
    built.add_special_tokens(tokens)
    own = tiny.save_tokenizer(tmp_path / "own", built, eos_token="</s>", bos_token="<s>", add_bos_token=True)
    texts = [f"abcdefghijklmnopqrstuvwxyz{n}" * 3 for n in range(9)]
    folder = prepare(texts, "--fim-rate", 1, "--fim-spm-rate", 0, "--tokenizer", own)
    found = [
        re.fullmatch(layout, folder.tokenizer.decode(folder.ids(row), False), re.DOTALL)
        for row in folder.kept
    ]
    assert [(one["a"] or "") + one["b"] + one["c"] for one in found if one] == texts
    assert not folder.manifest["tokenizer"]["added_tokens"]


def test_mellum_gets_the_suffix_first_under_its_files_name(prepare, tmp_path, monkeypatch):
    special = [tiny.EOS, "<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<filename>"]
    mellum = tiny.save_tokenizer(tmp_path / "mellum", tiny.byte_level(special))
    monkeypatch.setattr("codetune.models.tokenizer._SIZES_OF_MELLUM", range(300, 500))
    tiny.write_tree({"repo/a.py": "total = 1\n"})
    folder = prepare("repo", "--tokenizer", mellum, "--fim-rate", 1, "--workers", 1)
    text = folder.tokenizer.decode(folder.rows()[0]["input_ids"], skip_special_tokens=False)
    assert re.fullmatch(r"<filename>a.py\n<fim_suffix>.*<fim_prefix>.*<fim_middle>.*", text, re.DOTALL)
