"""The memory estimate against measured peaks, and the table of models against cards.

python -m benchmarks.memory measure     # real runs of small shapes
python -m benchmarks.memory qlora       # QLoRA's losses beside peft in a plain Trainer
python -m benchmarks.memory table       # the estimates for Qwen2.5-Coder
"""

import gc
import json
import sys
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from codetune.models.quantization import nf4
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.shards.reader import SplitReader
from codetune.train import TrainSettings, train
from codetune.train.data.batches import make_batch
from codetune.train.data.inputs import open_inputs
from codetune.train.data.order import Order
from codetune.train.distributed.hardware import find_hardware
from codetune.train.model.advice import estimate_fit, fits
from codetune.train.model.memory import ModelShape, Setup
from codetune.train.resolve import resolve
from codetune.train.trainer import ShardTrainer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# From the models' config.json. Those up to 3B tie their embeddings.
QWEN = {
    "1.5B": (1536, 8960, 28, 12, 2),
    "3B": (2048, 11008, 36, 16, 2),
    "7B": (3584, 18944, 28, 28, 4),
    "14B": (5120, 13824, 48, 40, 8),
    "32B": (5120, 27648, 64, 40, 8),
}
SMALL = {"deep": (256, 704, 24, 4, 2), "wide": (512, 2688, 6, 8, 1)}
LORA, QLORA = {"lora_rank": 16}, {"lora_rank": 16, "quantize": "4bit"}
CHECKPOINTING = {"gradient_checkpointing": True}
MODES = {
    "all weights": {},
    "all weights, checkpointing": CHECKPOINTING,
    "LoRA": LORA,
    "LoRA, checkpointing": LORA | CHECKPOINTING,
    "QLoRA, checkpointing": QLORA | CHECKPOINTING,
}


def config_of(shape, vocabulary, tied):
    shape = dict(zip(NAMES, shape, strict=True))
    return transformers.AutoConfig.for_model(
        "qwen2", **shape, vocab_size=vocabulary, tie_word_embeddings=tied
    )


class LiveTensors(TorchDispatchMode):
    """On a CPU, what a GPU's allocator would report: the most bytes that tensors held at once."""

    def __init__(self):
        super().__init__()
        self.known, self.now, self.peak = set(), 0, 0

    def note(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.device.type == "cpu" and id(storage) not in self.known:
            self.known.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self.forget, id(storage), storage.nbytes())

    def forget(self, key, size):
        self.known.discard(key)
        self.now -= size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.note(tensor)
        return result


def measured_peak(settings):
    if torch.cuda.is_available():
        train(settings)
        return json.loads((settings.out / "metrics.jsonl").read_text().splitlines()[-1])["peak_memory"]
    live, start = LiveTensors(), ShardTrainer.before_first_step

    def watched(trainer):
        start(trainer)
        gc.collect()
        for weight in trainer.model.parameters():
            live.note(weight)
        live.__enter__()

    with (
        mock.patch.object(ShardTrainer, "before_first_step", watched),
        mock.patch.object(ShardTrainer, "save_checkpoint", side_effect=InterruptedError),
    ):
        try:
            train(settings)
        except InterruptedError:
            live.__exit__(None, None, None)
    return live.peak


def shards_in(folder, length, **more):
    source = Path(json.__file__).parent
    settings = {
        "model": TOKENIZER,
        "seq_length": length,
        "packing": "concat",
        "repo_context": False,
        "validation_fraction": 0.0,
    } | more
    return preprocess(PreprocessSettings(dataset=str(source), out=folder / "shards", **settings))


def model_in(folder, shape, tied):
    model = transformers.AutoModelForCausalLM.from_config(config_of(shape, 49152, tied))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return str(folder)


def measure(folder, precision="auto", *only):
    shards_in(folder, 1024)
    for name, shape in SMALL.items():
        model = model_in(folder / name, shape, tied=name == "deep")
        for mode, flags in MODES.items():
            if only and f"{name} {mode}" not in only:
                continue
            settings = TrainSettings(
                shards=str(folder / "shards"),
                model=model,
                out=folder / f"{name} {mode}",
                **{"max_steps": 2, "batch_size": 1, "global_batch": 2, "precision": precision} | flags,
            )
            estimate = tensor_estimate(settings)
            peak = measured_peak(settings)
            print(
                f"| {name} | {mode} | {estimate / 1e6:,.0f} | {peak / 1e6:,.0f} | {estimate / peak - 1:+.0%} |",
                flush=True,
            )


def tensor_estimate(settings):
    inputs, hardware = open_inputs(settings), find_hardware(settings, None, {})
    return estimate_fit(resolve(settings, inputs, hardware, None)).memory


def qlora(folder):
    """SmolLM2-135M on the same rows, from the same adapters."""
    manifest, steps = shards_in(folder, 128, spy=False, packing="none"), 6
    flags = {"max_steps": steps, "batch_size": 1, "global_batch": 1, "log_every": 1, "precision": "fp32"}
    rates = {"learning_rate": 1e-3, "lr_scheduler": "constant", "weight_decay": 0.0}
    first, start = {}, ShardTrainer.before_first_step

    def noting(trainer):
        first.update({name: w.clone() for name, w in peft.get_peft_model_state_dict(trainer.model).items()})
        start(trainer)

    with mock.patch.object(ShardTrainer, "before_first_step", noting):
        train(TrainSettings(shards=str(folder / "shards"), out=folder / "run", **flags | rates | QLORA))
    ours = [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]

    reader = SplitReader(folder / "shards", manifest, "train")
    order = Order([len(reader)], [len(reader)], 1, 0).steps(0, steps)
    rows = [torch.tensor(make_batch([reader[pairs[0][1]]], False).tokens) for pairs in order]
    base = transformers.AutoModelForCausalLM.from_pretrained(
        TOKENIZER, quantization_config=nf4(torch.float32), dtype=torch.float32
    )
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    peft.set_peft_model_state_dict(model, first)
    arguments = transformers.TrainingArguments(
        folder / "plain",
        per_device_train_batch_size=1,
        max_steps=steps,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        train_sampling_strategy="sequential",
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]
    )
    trainer.train()
    theirs = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    print(
        ours,
        theirs,
        f"largest difference {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}",
        sep="\n",
    )


def table(_=None, length=4096):
    """For each card, the way that trains the most; with SPy's tokens, one row at once and checkpointing."""
    least = Setup(tokens=length, checkpointing=True)
    ways = {
        "No flags": least,
        "`--offload`": replace(least, zero=2, offload_optimizer=True),
        "`--zero 3 --offload`": replace(least, zero=3, offload_optimizer=True, offload_weights=True),
        "`--lora-rank 16`": replace(least, lora_rank=16),
        "`--lora-rank 16 --quantize 4bit`": replace(least, lora_rank=16, quantized=True),
    }
    cards = {"12 GB": (12, 1), "24 GB": (24, 1), "32 GB": (32, 1), "80 GB": (80, 1), "8 x 80 GB": (80, 8)}
    lines = ["| Model | " + " | ".join(cards) + " |", "|---" * (len(cards) + 1) + "|"]
    for name, sizes in QWEN.items():
        shape, cells = ModelShape.of_config(config_of(sizes, 152064, sizes[0] < 3000)), []
        for size, count in cards.values():
            many = {
                "No flags": replace(least, zero=2, devices=count),
                "`--zero 3`": replace(least, zero=3, devices=count),
            }
            many["`--zero 3 --offload`"] = replace(
                many["`--zero 3`"], offload_optimizer=True, offload_weights=True
            )
            many["`--lora-rank 16`"] = replace(many["No flags"], lora_rank=16)
            found = (
                f"{flags}, {shape.peak_bytes(setup) / 1e9:.0f} GB"
                for flags, setup in (many if count > 1 else ways).items()
                if fits(shape, setup, size * 10**9) and shape.host_bytes(setup) < 128e9 * count
            )
            cells.append(next(found, "Too small"))
        lines.append(f"| {name} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        task = {"measure": measure, "qlora": qlora, "table": table}[sys.argv[1]]
        print(task(Path(temporary), *sys.argv[2:]) or "")
