"""What every process of forked.py needs."""

import gc
import importlib
import os

os.environ.setdefault("DS_ACCELERATOR", "cpu")
for name in ("codetune.train.pipeline", "deepspeed", "peft", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
gc.freeze()
