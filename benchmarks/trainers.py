"""One way of training for some steps, on rows that all ways share. benchmarks.training and benchmarks.gpu start this.

python -m benchmarks.trainers '{"way": "trl", "shards": "shards/", "batch": 2, "steps": 6}'
"""

import contextlib
import importlib
import itertools
import json
import logging
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import datasets
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from benchmarks.corpus import SMOLLM2
from benchmarks.timing import OUT, run
from codetune import CodetuneError
from codetune.models.loading import has_native_bf16
from codetune.shards import inspect_folder
from codetune.shards.reader import SplitReader
from codetune.train import TrainSettings, train
from codetune.train.data.batches import make_batch
from codetune.train.data.order import Order
from codetune.train.metrics import peak_memory

GPU = torch.cuda.is_available()
RATE = 5e-5


@dataclass
class Job:
    way: str
    shards: str
    batch: int  # Rows at once.
    steps: int
    accumulation: int = 1
    model: str = SMOLLM2
    lora_rank: int | None = None

    def measure(self):
        """In a process of its own. None if the batch does not fit."""
        output = run("benchmarks.trainers", json.dumps(asdict(self))).output
        return json.loads(next(line for line in output.splitlines() if line.startswith("Result: "))[8:])


def rows_of_the_steps(shards, batch, steps):
    """In codetune's order, so that every way has the same tokens in each step."""
    reader = SplitReader(shards, inspect_folder(shards), "train")
    order = Order([len(reader)], [len(reader)], batch, 0)
    return [[reader[row] for _, row in pairs] for pairs in order.steps(0, steps)]


def as_record(row):
    batch = make_batch([row], cross_document_attention=False)
    return {
        "input_ids": batch.tokens.tolist(),
        "labels": batch.labels.tolist(),
        "position_ids": batch.positions.tolist(),
    }


def pieces(record):
    starts = [n for n, position in enumerate(record["position_ids"]) if position == 0]
    cuts = itertools.pairwise([*starts, len(record["labels"])])
    return [{name: values[start:end] for name, values in record.items()} for start, end in cuts]


def padded(records, length=0):
    length = length or max(len(record["labels"]) for record in records)
    filler = {"input_ids": [0] * length, "labels": [-100] * length, "position_ids": list(range(length))}
    return {name: torch.tensor([(r[name] + filler[name])[:length] for r in records]) for name in filler} | {
        "use_cache": False
    }


def arguments(batch, steps, accumulation=1):
    shared = {
        "output_dir": OUT,
        "max_steps": steps,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "learning_rate": RATE,
    }
    shared |= {
        "lr_scheduler_type": "constant",
        "weight_decay": 0.05,
        "bf16": has_native_bf16(GPU),
        "use_cpu": not GPU,
    }
    return shared | {
        "logging_steps": 1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "report_to": [],
    }


def by_trainer(job, steps, note):
    class Clock(TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                note(logs["loss"])

    way, options = (
        job.way,
        {"dtype": torch.bfloat16 if job.lora_rank and has_native_bf16(GPU) else torch.float32},
    )
    if way == "trl-liger":  # flash-attn has no wheel, and this is the same FlashAttention-2 kernel.
        importlib.import_module("codetune.train.step.attention")
        options["attn_implementation"] = "varlen"
    model = AutoModelForCausalLM.from_pretrained(job.model, use_kernels=False, **options)
    records, batch = [as_record(row) for rows in steps for row in rows], len(steps[0])
    if way.startswith("trl"):
        from peft import LoraConfig
        from trl import SFTConfig, SFTTrainer

        # These rows are what its bfd_split packing makes; its default would truncate long files.
        data = [
            {"input_ids": row.tokens.tolist(), "seq_lengths": row.piece_lengths.tolist()}
            | ({} if row.mask is None else {"completion_mask": row.mask.tolist()})
            for rows in steps
            for row in rows
        ]
        config = SFTConfig(
            **arguments(job.batch, len(steps), job.accumulation),
            use_liger_kernel=way == "trl-liger" and GPU,
            padding_free=True,
            max_length=None,
            completion_only_loss="completion_mask" in data[0],
            gradient_checkpointing=False,
            torch_compile=way == "trl-compiled",
        )
        trainer = SFTTrainer(
            model,
            config,
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=AutoTokenizer.from_pretrained(job.model),
            peft_config=job.lora_rank
            and LoraConfig(
                task_type="CAUSAL_LM",
                r=job.lora_rank,
                lora_alpha=2 * job.lora_rank,
                target_modules="all-linear",
            ),
        )
    elif way == "padded":  # Each step's conversations one to a row of 512, as instruction scripts have them.
        groups = [[piece for row in rows for piece in pieces(as_record(row))] for rows in steps]
        config = TrainingArguments(**arguments(1, len(steps)), remove_unused_columns=False)
        trainer = Trainer(model, config, lambda own: padded(own[0], 512), groups)
    else:
        trainer = Trainer(
            model,
            TrainingArguments(**arguments(batch, len(steps)), remove_unused_columns=False),
            padded,
            records,
        )
    trainer.add_callback(Clock())
    trainer.train()


def by_codetune(job, note):
    def listen(progress):
        if progress.phase == "Training" and progress.done:
            note(float(progress.note.split()[1].rstrip(",")))
            if progress.done == job.steps:
                raise StopIteration  # The others save nothing either.

    logging.basicConfig()
    logging.getLogger("codetune").setLevel(logging.INFO)
    # The first steps of a long run, so that codetune makes the choices that it would make for one.
    settings = {"batch_size": job.batch, "gradient_accumulation": job.accumulation, "max_steps": 10**6}
    settings |= {"lr_scheduler": "constant", "learning_rate": RATE, "devices": 1, "lora_rank": job.lora_rank}
    settings |= {"codetune-compiled": {"compile": True}, "codetune-eager": {"compile": False}}.get(
        job.way, {}
    )
    with contextlib.suppress(StopIteration):
        train(TrainSettings(shards=job.shards, model=job.model, out=OUT, **settings), listen)


def measure(job):
    times, losses = [], []
    rows = rows_of_the_steps(Path(job.shards), job.batch * job.accumulation, job.steps)

    def note(loss):
        times.append(time.monotonic())
        losses.append(loss)

    if job.way.startswith("codetune"):
        by_codetune(job, note)
    else:
        by_trainer(job, rows, note)
    # The median step, which leaves out those that compile or warm up.
    speeds = sorted(
        make_batch(own, False).trained / (end - start)
        for own, start, end in zip(rows[1:], times, times[1:], strict=False)
    )
    memory = peak_memory(torch.device("cuda" if GPU else "cpu"))
    return {"speed": speeds[len(speeds) // 2], "memory": memory, "loss": sum(losses) / len(losses)}


if __name__ == "__main__":
    try:
        result = measure(Job(**json.loads(sys.argv[1])))
    except (torch.OutOfMemoryError, CodetuneError) as error:
        if "out of memory" not in str(error).lower():
            raise
        result = None
    print("\nResult:", json.dumps(result))
