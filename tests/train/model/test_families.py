"""What the models that people really tune need, on tiny ones of their kinds."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests import tiny
from tests.conftest import thorough
from tests.encode.conftest import CASES
from tests.train.conftest import FROZEN, Run, execution, load, summed_loss

pytestmark = pytest.mark.slow

TEXTS = [tiny.program(number) for number in range(8)]


@pytest.fixture(params=["in tokenizer.json", "only in the settings"])
def with_bos(request, tmp_path):
    built = tiny.byte_level(special=(tiny.EOS, "<s>"))
    built.post_processor = processors.ByteLevel()
    if request.param == "in tokenizer.json":
        built.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    own = tiny.save_tokenizer(tmp_path / "own", built, bos_token="<s>", add_bos_token="only" in request.param)
    return tiny.save_model(tmp_path / "bos", own)


@pytest.mark.parametrize("packing", ["best-fit", "concat", "none"])
def test_every_piece_opens_with_bos_also_after_a_removal(prepare, codetune, with_bos, packing):
    folder = prepare(
        TEXTS,
        "--no-spy",
        "--model",
        with_bos,
        "--tokenizer",
        with_bos,
        "--seq-length",
        17,
        "--packing",
        packing,
    )
    codetune("remove", "out", "--hash", folder.kept[1]["content_hash"], "--out", "fewer").ok()
    for own, texts in ((folder, TEXTS), (tiny.Folder("fewer"), [TEXTS[0], *TEXTS[2:]])):
        codetune("verify", own).ok()
        for row, text in zip(own.kept, texts, strict=True):
            assert {piece[0] for piece in own.pieces(row)} == {1}
            assert [token for piece in own.pieces(row) for token in piece[1:]] == [
                *own.tokenizer.encode(text, add_special_tokens=False).ids,
                0,
            ]
    if packing == "concat":
        assert {len(row["input_ids"]) for row in folder.rows()[:-1]} == {17}


def test_final_tokenizes_as_it_was_trained(make_shards, attempt_training, with_bos):
    data = make_shards(TEXTS, spy=False, model=str(with_bos), seq_length=32)
    assert "Warning" not in attempt_training(*FROZEN, data=data).ok().err
    first, *later = data.pieces(data.kept[0])
    assert (
        AutoTokenizer.from_pretrained("run/final").encode(TEXTS[0])
        == [*first, *(t for p in later for t in p[1:])][:-1]
    )


def test_gemma_refuses_an_older_folder_without_those(
    make_shards, attempt_training, with_bos, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "codetune.preprocess.phases.map.pieces_with_bos", lambda ids, bos, _: [np.append(bos, ids)]
    )
    data = make_shards(TEXTS, spy=False, model=str(with_bos), seq_length=32)
    del data.manifest["settings"]["bos_in_each_piece"]
    (data.path / "manifest.json").write_text(json.dumps(data.manifest))
    attempt_training(*FROZEN, data=data).ok()
    gemma = tiny.save_model(tmp_path / "gemma", with_bos, "gemma", head_dim=8)
    attempt_training("--model", gemma, *FROZEN, data=data, out="other").refused("have no BOS")


def test_an_architecture_whose_tokenizer_class_overrules_the_file_warns(attempt_training, other_model):
    assert "PreTrainedTokenizerFast" in attempt_training("--model", other_model("qwen2"), *FROZEN).ok().err


def test_a_tokenizer_that_lost_a_rule_warns_and_the_shards_is_exported(attempt_training, train, make_shards):
    data, saved = make_shards(TEXTS, spy=False), train(*FROZEN, out="first").final  # It has more tokens, too.
    definition = json.loads((saved / "tokenizer.json").read_text())
    definition["pre_tokenizer"] = definition["pre_tokenizer"]["pretokenizers"][1]
    (saved / "tokenizer.json").write_text(json.dumps(definition))
    assert "other rules" in attempt_training("--model", saved, *FROZEN, data=data).ok().err
    exported = AutoTokenizer.from_pretrained("run/final")
    assert exported.encode(TEXTS[0]) == data.ids(data.kept[0])[:-1]
    assert len(exported) == len(AutoTokenizer.from_pretrained(saved))


def test_plain_python_beside_spy_is_refused_unless_it_was_asked_for(attempt_training, make_shards, shards):
    def beside_spy(**settings):
        data = make_shards(TEXTS, tokenizer=str(shards.path), **settings)
        return attempt_training("--shards", data, "--dry-run")

    beside_spy(language="go").ok()
    beside_spy(language="python", spy=False).ok()
    beside_spy(language="python", fim_rate=0.5).refused("--spy", "--no-spy")


@pytest.mark.parametrize("has_file", [True, False])
def test_the_advice_for_a_tokenizer_with_code_works(
    attempt, attempt_training, other_model, tokenizer, has_file
):
    source = other_model()
    (source / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": tiny.EOS, "auto_map": {"AutoTokenizer": ["a.B", None]}})
    )
    if not has_file:
        (source / "tokenizer.json").unlink()
    attempt(TEXTS, "--model", source).refused("auto_map", "--tokenizer")
    attempt(TEXTS, "--model", source, "--tokenizer", tokenizer, "--seq-length", 64, "--spy").ok()
    attempt_training("--max-steps", 1, data="out").ok()
    assert (
        len(Run("run").weights()["model.embed_tokens.weight"])
        >= tiny.Folder("out").tokenizer.get_vocab_size()
        > 400
    )


def test_a_model_with_only_tekken_json_trains(prepare, train, other_model):
    source, pieces = other_model(), [bytes([n]) for n in range(256)] + [b"de", b"def"]
    for file in source.glob("tokenizer*"):
        file.unlink()
    tekken = {
        "config": {
            "pattern": r"\s+|\S+",
            "default_vocab_size": 268,
            "default_num_special_tokens": 10,
            "version": "v7",
        },
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(piece).decode()} for n, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": n, "token_str": text, "is_control": True}
            for n, text in enumerate(["<unk>", "<s>", "</s>", "<pad>"])
        ],
    }
    (source / "tekken.json").write_text(json.dumps(tekken))
    folder = prepare(["def a"], "--model", source, "--tokenizer", source, "--no-spy", "--seq-length", 64)
    assert folder.ids(folder.kept[0]) == [1, 267, 10 + ord(" "), 10 + ord("a"), 2]
    assert AutoTokenizer.from_pretrained(train(*FROZEN, data=folder).final).encode("def") == [1, 267]


def wrapper(kind, tokenizer):
    text = {
        "vocab_size": 400,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "head_dim": 8,
    }
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8}
    more = {"mm_tokens_per_image": 4} if kind == "gemma3" else {}
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=vision | ({} if more else {"head_dim": 8}), **more
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(kind)
    shutil.copytree(tokenizer, kind, dirs_exist_ok=True)
    Path(kind, "preprocessor_config.json").write_text('{"size": 16}')
    Path(kind, "tokenizer_config.json").write_text(
        json.dumps({"eos_token": tiny.EOS, "extra_special_tokens": {"boi_token": "<|im_start|>"}})
    )
    return Path(kind)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gemma3", ("--lora-rank", 2)),
        ("mistral3", ()),
        thorough("mistral3", ("--lora-rank", 2)),
        thorough("gemma3", ("--devices", 2)),
    ],
)
def test_only_the_text_part_of_a_model_for_pictures_is_trained(
    attempt_training, tokenizer, shards, kind, flags
):
    source = wrapper(kind, tokenizer)
    attempt_training("--model", source, *flags, "--dry-run").ok()
    attempt_training("--model", source, "--max-steps", 3, *flags).ok()
    assert execution()["fused_loss"]
    run, before = Run("run"), load_file(source / "model.safetensors")
    after = run.weights()
    assert after.keys() >= before.keys()
    changed = {name for name, weight in before.items() if not torch.equal(weight, after[name])}
    assert changed
    assert not [name for name in changed if "vision" in name or "projector" in name]
    if "--lora-rank" in flags:
        assert not [
            name for name in load_file(run.final / "adapter/adapter_model.safetensors") if "vision" in name
        ]
    total, targets = summed_loss(
        AutoModelForImageTextToText.from_pretrained(run.final), shards.rows("validation")
    )
    assert run.series("eval_loss")[-1] == pytest.approx(total.item() / targets, rel=1e-4)
    assert (run.final / "preprocessor_config.json").read_text() == '{"size": 16}'
    assert AutoTokenizer.from_pretrained(run.final).boi_token == "<|im_start|>"


@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)])
def test_gpt_oss_is_unpacked_whatever_the_device(train, other_model, monkeypatch, flags):
    from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

    source = other_model("gpt_oss", head_dim=8, num_local_experts=2, num_experts_per_tok=1)
    weights = load_file(source / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.full(
            (experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8
        )  # 1.0
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 6, dtype=torch.uint8)
    save_file(weights, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (source / "config.json").write_text(json.dumps(config))
    asked = []  # On a GPU with Triton, this is what would go on to the Hub's kernel.
    monkeypatch.setattr(
        Mxfp4HfQuantizer,
        "validate_environment",
        lambda self, **_: asked.append(self.quantization_config.dequantize),
    )
    final = train("--model", source, *FROZEN, *flags).final
    assert set(asked) == {True}
    assert "quantization_config" not in json.loads((final / "config.json").read_text())
    assert load(final).model.layers[0].mlp.experts.down_proj.unique().tolist() == [2**-6]


@pytest.mark.parametrize("kind", ["mixtral", thorough("qwen3_moe")])
def test_lora_dropout_works_on_a_mixture_of_experts(train, attempt_training, other_model, kind):
    experts = (
        {"num_local_experts": 4}
        if kind == "mixtral"
        else {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    )
    flags = (
        "--model",
        other_model(kind, **experts),
        "--lora-rank",
        2,
        "--max-steps",
        3,
        "--learning-rate",
        0.05,
        "--save-every",
        2,
    )
    dropped = train(*flags, "--lora-dropout", 0.5)
    assert dropped.series("grad_norm")[0] != train(*flags, out="plain").series("grad_norm")[0]
    train(*flags, "--lora-dropout", 0.5, "--resume-from", "run/checkpoint-2", out="resumed").assert_like(
        dropped
    )


@pytest.mark.parametrize("stops_already", [False, True])
def test_lora_teaches_a_base_model_the_token_that_ends_its_own_template(
    make_shards, train, other_model, stops_already
):
    source = other_model(
        tie_word_embeddings=False, initializer_range=0.1, eos_token_id=[0, 2] if stops_already else 0
    )
    shutil.copy(CASES / "base_template.jinja", source / "chat_template.jinja")
    records = list(map(json.loads, (CASES / "short_answers.jsonl").read_text().splitlines()))
    run = train(
        "--lora-rank", 2, "--max-steps", 1, "--weight-decay", 0, data=make_shards(records, model=str(source))
    )
    moved = (
        run.weights()["lm_head.weight"] - load_file(source / "model.safetensors")["lm_head.weight"]
    ).abs()
    assert moved[2].max() == pytest.approx(0 if stops_already else 0.004, rel=0.01)  # The rate of new tokens.
    assert not moved[3:].any()


@pytest.mark.parametrize("kind", ["mixtral", thorough("gemma3"), thorough("gpt_neox")])
@pytest.mark.parametrize("flags", [(), ("--lora-rank", 2)])
def test_a_model_whose_weights_are_saved_under_other_names_resumes(
    train, other_model, tokenizer, kind, flags
):
    source = wrapper(kind, tokenizer) if kind == "gemma3" else other_model(kind)
    flags = (*flags, "--model", source, "--max-steps", 3, "--save-every", 2)
    whole = train(*flags)
    train(*flags, "--resume-from", "run/checkpoint-2", out="resumed").assert_like(whole, tolerance=0)
