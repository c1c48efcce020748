"""One way of training SmolLM2 for some steps, on rows that all ways share. benchmarks.training starts this.

python -m benchmarks.trainers WAY SHARDS ROWS_IN_A_BATCH STEPS
"""

import itertools
import json
import resource
import sys
import time
from pathlib import Path

import datasets
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

from benchmarks.corpus import SMOLLM2
from benchmarks.timing import OUT
from codetune.shards import inspect_folder
from codetune.shards.reader import SplitReader
from codetune.train import TrainSettings, train
from codetune.train.data.batches import make_batch
from codetune.train.data.order import Order
from codetune.train.distributed.hardware import has_native_bf16

GPU = torch.cuda.is_available()
RATE = 5e-5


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


def arguments(batch, steps):
    shared = {
        "output_dir": OUT,
        "max_steps": steps,
        "per_device_train_batch_size": batch,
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


def by_trainer(way, steps, note):
    class Clock(TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                note(logs["loss"])

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    records, batch = [as_record(row) for rows in steps for row in rows], len(steps[0])
    if way.startswith("trl"):
        from trl import SFTConfig, SFTTrainer

        # These rows are what its bfd_split packing makes; its default would truncate long files.
        data = [
            {"input_ids": row.tokens.tolist(), "seq_lengths": row.piece_lengths.tolist()}
            | ({} if row.mask is None else {"completion_mask": row.mask.tolist()})
            for rows in steps
            for row in rows
        ]
        config = SFTConfig(
            **arguments(batch, len(steps)),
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
            processing_class=AutoTokenizer.from_pretrained(SMOLLM2),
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


def by_codetune(way, shards, batch, steps, note):
    def listen(progress):
        if progress.phase == "Training" and progress.done:
            note(float(progress.note.split()[1].rstrip(",")))
            if progress.done == steps:
                raise StopIteration  # The others save nothing either.

    settings = {
        "batch_size": batch,
        "global_batch": batch,
        "max_steps": steps,
        "compile": way.endswith("compiled"),
    }
    settings |= {"lr_scheduler": "constant", "learning_rate": RATE, "devices": 1, "zero": 0}
    try:
        train(TrainSettings(shards=str(shards), out=OUT, **settings), listen)
    except StopIteration:
        return


def main(way, shards, batch, steps):
    shards, batch, times, losses = Path(shards), int(batch), [], []
    rows = rows_of_the_steps(shards, batch, int(steps))

    def note(loss):
        times.append(time.monotonic())
        losses.append(loss)

    if way.startswith("codetune"):
        by_codetune(way, shards, batch, len(rows), note)
    else:
        by_trainer(way, rows, note)
    memory = (
        torch.cuda.max_memory_allocated()
        if GPU
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    # The median step, which leaves out those that compile or warm up.
    speeds = sorted(
        make_batch(own, False).trained / (end - start)
        for own, start, end in zip(rows[1:], times, times[1:], strict=False)
    )
    print(
        "\n"
        + json.dumps({"speed": speeds[len(speeds) // 2], "memory": memory, "loss": sum(losses) / len(losses)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
