import json
import random
from types import SimpleNamespace

import fastokens
import pytest
from tokenizers import Tokenizer, normalizers, processors

from codetune.encode.text import TextEncoder
from codetune.models.tokenizer import load_tokenizer
from codetune.spy import encode
from codetune.spy.grammar import PLACEHOLDERS
from tests import tiny

TEXTS = [tiny.program(number) for number in range(5)]


def plain_ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder.path / "tokenizer")


def test_stored_ids_equal_the_reference_on_odd_strings(prepare, tokenizer):
    chance = random.Random(0)
    alphabet = [
        *"ab1 23\n\t\r'.,_",
        "'s",
        "  ",
        "²",
        "٣",
        "é",
        "中",
        "🙂",
        "\x0c",
        "\x85",
        "\u2028",
        "\x1c",
        "\ua7cb",
    ]
    texts = list(dict.fromkeys("x" + "".join(chance.choices(alphabet, k=30)) for _ in range(500)))
    folder = prepare(texts, "--no-spy", "--filters", "none")
    reference = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    assert TextEncoder(load_tokenizer(tokenizer), fast=True).is_fast
    assert [folder.ids(row) for row in folder.kept] == [[*plain_ids(reference, text), 0] for text in texts]


@pytest.mark.parametrize("texts", [["x  ½ y"], ["n =  ①", "m =  12"], ["a  ٣٣", "b  ²"]])
def test_a_digit_of_another_script_does_not_cost_the_fast_tokenizer(tokenizer, texts):
    reference = Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    encoder = TextEncoder(load_tokenizer(tokenizer), fast=True)
    assert [ids.tolist() for ids in encoder.encode(texts)] == [plain_ids(reference, text) for text in texts]
    assert encoder.is_fast


@pytest.mark.parametrize("wrong_on", ["def f(x1", "Module"], ids=["the probe", "real documents"])
def test_a_fast_tokenizer_that_differs_changes_no_byte(prepare, monkeypatch, wrong_on):
    expected = prepare(TEXTS, "--no-spy").files()
    honest = fastokens.Tokenizer

    def load_wrong(definition):
        encode = honest.from_json_str(definition).encode_batch_flat

        def encode_wrongly(texts, **options):
            return encode([text[::-1] if wrong_on in text else text for text in texts], **options)

        return SimpleNamespace(encode_batch_flat=encode_wrongly)

    monkeypatch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_json_str=load_wrong))
    assert prepare(TEXTS, "--no-spy", out="again").files() == expected


@pytest.mark.parametrize(("template", "bos"), [(None, []), ("<s> $A", [1]), (f"<s> $A {tiny.EOS}", [1])])
def test_a_document_has_its_native_bos_once_and_one_eos(prepare, tmp_path, template, bos):
    tokenizer = tiny.byte_level(special=[tiny.EOS, "<s>"])
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[(tiny.EOS, 0), ("<s>", 1)]
        )
    source = tiny.save_tokenizer(tmp_path / "t", tokenizer)
    folder = prepare(TEXTS, "--no-spy", "--tokenizer", source, "--seq-length", 1024)
    assert [folder.ids(row) for row in folder.kept] == [
        [*bos, *plain_ids(tokenizer, text), 0] for text in TEXTS
    ]


def test_a_tokenizer_without_eos_needs_one_named(attempt, prepare, tmp_path):
    source = tiny.save_tokenizer(tmp_path / "t", tiny.byte_level(), eos_token=None)
    attempt(TEXTS, "--tokenizer", source).refused("--eos-token")
    for eos in ("<|im_end|>", "<new>"):
        folder = prepare(TEXTS, "--tokenizer", source, "--eos-token", eos)
        assert folder.ids(folder.kept[0])[-1] == folder.tokenizer.token_to_id(eos)


def test_spelled_control_tokens_stay_text(prepare, tmp_path):
    tokenizer = tiny.byte_level()
    tokenizer.add_tokens(["<|fim_prefix|>"])  # Not marked special, as in Qwen's.
    text = "x = '<|endoftext|> <|im_end|> <|fim_prefix|>'\n"
    folder = prepare(
        [text], "--control-tokens", "text", "--tokenizer", tiny.save_tokenizer(tmp_path / "t", tokenizer)
    )
    assert not set(folder.ids(folder.kept[0])[:-1]) & set(tokenizer.get_added_tokens_decoder())
    assert folder.texts() == [text]


def test_a_tokenizer_that_drops_white_space_is_refused(attempt, tmp_path):
    tokenizer = tiny.byte_level()
    tokenizer.normalizer = normalizers.Replace("  ", " ")
    attempt(TEXTS, "--tokenizer", tiny.save_tokenizer(tmp_path / "t", tokenizer)).refused("changes code")


def test_characters_that_the_tokenizer_loses_are_counted(prepare, tmp_path):
    definition = json.loads(tiny.byte_level().to_str())
    definition["model"]["vocab"]["unused"] = definition["model"]["vocab"].pop("Ą")  # The byte 0x04.
    source = tiny.save_tokenizer(tmp_path / "t", Tokenizer.from_str(json.dumps(definition)))
    folder = prepare(
        ["a = '\x04'\n", "a = 'é\x05'\n"], "--no-spy", "--filters", "none", "--tokenizer", source
    )
    assert [row["changes"] for row in folder.kept] == [["altered_by_tokenizer"], []]


@pytest.mark.parametrize("legacy", [True, False])
def test_placeholders_bring_no_stray_space_to_a_sentencepiece_tokenizer(prepare, tmp_path, legacy):
    source = tiny.save_tokenizer(tmp_path / "t", tiny.sentencepiece(legacy), eos_token="</s>")
    folder = prepare(TEXTS, "--spy", "--tokenizer", source)
    reloaded = auto_tokenizer(folder)
    for row, text in zip(folder.kept, TEXTS, strict=True):
        ids = folder.ids(row)[:-1]
        assert reloaded.decode(ids) == encode(text)
        assert reloaded.encode(encode(text), add_special_tokens=False) == ids
    assert all(len(reloaded.encode(name, add_special_tokens=False)) == 1 for name in PLACEHOLDERS)
    assert load_tokenizer(folder.path / "tokenizer").extends(load_tokenizer(source))


def test_saved_truncation_and_padding_do_not_apply(prepare, tmp_path):
    tokenizer = tiny.byte_level()
    expected = [[*plain_ids(tokenizer, text), 0] for text in TEXTS]
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=2000)
    folder = prepare(TEXTS, "--no-spy", "--tokenizer", tiny.save_tokenizer(tmp_path / "t", tokenizer))
    assert [folder.ids(row) for row in folder.kept] == expected


def test_ids_beyond_16_bits_read_back(prepare, tmp_path):
    definition = json.loads(tiny.byte_level().to_str())
    vocab = definition["model"]["vocab"]
    vocab |= {f"filler{number}": number for number in range(len(vocab), 65_530)}
    source = tiny.save_tokenizer(tmp_path / "t", Tokenizer.from_str(json.dumps(definition)))
    text = "if a:\n    pass\nelse:\n    pass\n"
    folder = prepare([text], "--spy", "--tokenizer", source)
    assert 65_536 in folder.ids(folder.kept[0])
    assert folder.texts() == [encode(text)]


def test_text_that_spells_a_placeholder_decodes_unchanged(prepare):
    python, svg = 'x = "<true> <NAME>"  # <KEY> <g>\n', "<svg><g><path/></g></svg>\n"
    folder = prepare([{"content": python, "path": "a.py"}, {"content": svg, "path": "a.svg"}], "--spy")
    decoded = [
        auto_tokenizer(folder).decode(folder.ids(row), skip_special_tokens=True) for row in folder.kept
    ]
    assert decoded == ['x="<true> <NAME>"# <KEY> <g>\n', svg]


def test_another_shard_folder_lends_its_tokenizer(prepare):
    first = prepare(TEXTS, "--spy", out="first")
    second = prepare(TEXTS, "--tokenizer", first, "--no-spy")
    assert second.manifest["tokenizer"] == first.manifest["tokenizer"]
    assert first.manifest["tokenizer"]["added_tokens"] == PLACEHOLDERS


def test_a_tokenizer_with_only_older_files_is_converted(prepare, tmp_path):
    (source := tmp_path / "old").mkdir()
    tiny.byte_level().model.save(str(source))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert prepare(TEXTS, "--no-spy", "--tokenizer", source).texts() == TEXTS


def test_a_tokenizer_that_needs_remote_code_is_refused(attempt, tmp_path):
    source = tiny.save_tokenizer(tmp_path / "t", tiny.byte_level(), auto_map={"AutoTokenizer": ["a.B", None]})
    attempt(TEXTS, "--tokenizer", source).refused("remote code")


def test_rows_longer_than_the_models_context_only_warn(attempt, model):
    assert "exceeds the 256 positions" in attempt(TEXTS, "--model", model).ok().err
