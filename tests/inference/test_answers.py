import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.train.conftest import Run, summed_loss

pytestmark = pytest.mark.slow

PAIRS = [
    {"prompt": "Add.", "completion": "return a + b"},
    {"prompt": "Count the items.", "completion": "total(items)"},
]


@pytest.mark.parametrize("template", [None, "Q: {prompt} A: {response}"])
def test_a_base_model_learns_to_answer_and_to_stop(codetune, make_shards, learn, template):
    final = learn(make_shards(PAIRS, validation_size=None, template=template))
    tokenizer, model = AutoTokenizer.from_pretrained(final), AutoModelForCausalLM.from_pretrained(final)
    for pair in PAIRS:
        outcome = codetune("generate", "--model", final, "--prompt", pair["prompt"]).ok()
        assert (outcome.out, outcome.err) == (pair["completion"] + "\n", "")
    if template is None:
        messages = [{"role": "user", "content": "Add."}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        assert tokenizer.decode(model.generate(**inputs, max_new_tokens=40)[0]).endswith(
            "return a + b<|im_end|>"
        )


def test_only_answers_count_though_padding_has_the_id_of_eos(make_shards, learn):
    records = [{"prompt": f"q{n}", "completion": "7" * n} for n in range(1, 12)]
    folder = make_shards(records, template="{prompt}\n{response}", packing="none")
    assert all(row["input_ids"][-1] == 0 and row["completion_mask"][-1] for row in folder.rows())
    run = Run(learn(folder, steps=1, learning_rate=0, global_batch=8, cross_document_attention=True).parent)
    with torch.no_grad():
        total, targets = summed_loss(AutoModelForCausalLM.from_pretrained(run.final), folder.rows())
    assert run.series("loss") == pytest.approx([float(total) / targets], rel=1e-5)


def test_lora_also_trains_the_templates_control_tokens(make_shards, learn, model):
    final = learn(make_shards(PAIRS, validation_size=None), steps=3, lora_rank=2)
    before, after = (
        AutoModelForCausalLM.from_pretrained(f).get_input_embeddings().weight for f in (model, final)
    )
    assert (before != after).any(dim=1).nonzero().flatten().tolist() == [1, 2]


def test_a_gap_is_filled(codetune, make_shards, learn, model):
    text = "total = size + 1\n"
    folder = make_shards([text] * 2, validation_size=None, spy=False, fim_rate=1, fim_spm_rate=0)
    prefix, rest = folder.texts()[0].removeprefix("<fim_prefix>").split("<fim_suffix>")
    flags = ("--prompt", prefix, "--suffix", rest.split("<fim_middle>")[0])
    assert codetune("generate", "--model", learn(folder, steps=100), *flags).ok().out == text
    codetune("generate", "--model", model, *flags).refused("--fim-rate")
