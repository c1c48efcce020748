"""codetune beside TRL with flash attention and Liger, on one GPU: python -m benchmarks.gpu [CASE ...]

It needs no network: the models are random weights in real shapes, and the corpus and the tokenizer come from torch's
own source. Each way gets its best micro-batch, and every step has the same rows.
"""

import argparse
import itertools
from dataclasses import replace
from pathlib import Path

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.corpus import WORK
from benchmarks.trainers import GPU, Job, rows_of_the_steps
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.train.data.batches import make_batch
from codetune.train.distributed.gpus import find_card
from codetune.train.model.flops import Flops

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# The architecture, its sizes, whether the head is tied, the row length, the micro-batches to try, and LoRA's rank.
CASES = {
    "135M": ("llama", (49_226, 576, 1536, 30, 9, 3), True, 1024, (64, 32), None),
    "1.5B": ("qwen2", (151_936, 1536, 8960, 28, 12, 2), True, 4096, (4, 2), None),
    "7B-LoRA": ("qwen2", (152_064, 3584, 18_944, 28, 28, 4), False, 4096, (2, 1), 16),
    "tiny": ("qwen2", (8256, 64, 128, 2, 4, 2), True, 128, (4,), 4),  # To try this script.
}
SOURCE, EOS, TOKENS_IN_A_STEP = Path(torch.__file__).parent, "<|endoftext|>", 131_072
MOST_STEPS = 10


def make_model(name):
    kind, sizes, tied, *_ = CASES[name]
    config = AutoConfig.for_model(
        kind,
        **dict(zip(SIZES, sizes, strict=True)),
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
        bos_token_id=0,
        eos_token_id=0,
    )
    if not ((folder := WORK / f"random-{name}") / "tokenizer.json").exists():
        with torch.device("cuda" if GPU else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        texts = (
            file.read_text(errors="replace") for file in itertools.islice(sorted(SOURCE.rglob("*.py")), 400)
        )
        tokenizer.train_from_iterator(texts, 8192, show_progress=False, special_tokens=[EOS])
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()), eos_token=EOS
        ).save_pretrained(folder)
    return folder, config


def flops_per_trained_token(job, config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config).requires_grad_(not job.lora_rank)
    batch = make_batch(
        [row for rows in rows_of_the_steps(Path(job.shards), job.batch, job.steps) for row in rows], False
    )
    return Flops.of(model)(batch) / batch.trained


def make_shards(name):
    *_, length, _, _ = CASES[name]
    shards = WORK / f"shards-random-{name}"
    if not (shards / "manifest.json").exists():
        settings = PreprocessSettings(
            dataset=str(SOURCE),
            out=shards,
            model=str(make_model(name)[0]),
            seq_length=length,
            spy=False,
            repo_context=False,
            fim_rate=0,
            validation_fraction=0,
            include="*.py",
            workers=1,
            max_tokens=2 * MOST_STEPS * TOKENS_IN_A_STEP,
        )
        preprocess(settings)
    return shards


def compare(name, ways, steps):
    *_, length, batches, lora_rank = CASES[name]
    model, config = make_model(name)
    shards = make_shards(name)
    rows = TOKENS_IN_A_STEP // length // (8 if lora_rank else 1) if GPU else batches[0]
    job, ours = Job("", str(shards), rows, steps, model=str(model), lora_rank=lora_rank), None
    flops, peak = flops_per_trained_token(job, config), (card := find_card()) and card.peak_flops
    for way in ways:
        results = {b: replace(job, way=way, batch=b, accumulation=rows // b).measure() for b in batches}
        if not any(results.values()):
            print(f"| {name} at {length:,} | {way} | out of memory |", flush=True)
            continue
        batch, best = max(((b, r) for b, r in results.items() if r), key=lambda pair: pair[1]["speed"])
        ours, mfu = ours or best, f"{best['speed'] * flops / peak:.1%}" if peak else ""
        figures = f"{best['speed']:,.0f} | {ours['speed'] / best['speed']:.2f}x | {mfu} | {best['memory'] / 1e9:.1f} GB"
        print(f"| {name} at {length:,} | {way} | {batch} | {figures} | {best['loss']:.3f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES)[:3], help=", ".join(CASES))
    parser.add_argument("--ways", default="codetune,trl-liger", help="also codetune-eager and trl")
    parser.add_argument("--steps", type=int, default=MOST_STEPS, choices=range(3, MOST_STEPS + 1))
    options = parser.parse_args()
    print(f"On {card.name if (card := find_card()) else 'a CPU'}, with torch {torch.__version__}.\n")
    print("| Model | Way | Micro-batch | Tokens/s | codetune's lead | MFU | Peak memory | Mean loss |")
    print("|---" * 8 + "|")
    for name in options.cases:
        compare(name, options.ways.split(","), options.steps)


if __name__ == "__main__":
    main()
