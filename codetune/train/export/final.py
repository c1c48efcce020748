"""Turns a checkpoint into final/: a plain Hugging Face model folder."""

import filecmp
import json
import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from codetune.arrays import Array
from codetune.errors import CodetuneError
from codetune.files import PARTIAL, follow_umask, read_json, set_aside, write_text
from codetune.models.files import PROCESSOR_FILES, stops_in
from codetune.models.fim_formats import fim_format
from codetune.models.parts import is_part_of_a_model
from codetune.models.runs import EARLIER_FINAL, FINAL, RunState
from codetune.models.tokenizer import Json, Tokenizer
from codetune.models.trained_on import names_of, read_trained_on, write_trained_on
from codetune.models.traits import ModelTraits, read_traits, write_traits
from codetune.shards.ledger import read_ledger
from codetune.shards.manifest import UNKNOWN_LANGUAGE
from codetune.train.data.inputs import Folder, Inputs
from codetune.train.export.card import model_card, usage_of
from codetune.train.export.check import check_predictions
from codetune.train.export.modelfile import modelfile, needs_gguf
from codetune.train.export.older_keys import add_older_keys
from codetune.train.plan import TrainPlan

log = logging.getLogger(__name__)

_MODEL_FILES = ("config.json", "generation_config.json", "model*.safetensors*", "*.py")
# Qwen2.5-Coder writes these, and runtimes show them as text.
_AFTER_A_MIDDLE = ("<|fim_pad|>", "<|file_sep|>")
_PROBE = 'def f(x1):\n\n    if x1.y  == 2024:\n\t\treturn ("It\'S e\u0301", -10)\n'


def export(checkpoint: Path, plan: TrainPlan, run: RunState, evaluation: dict[str, Any]) -> None:
    """Write final/, which appears whole or not at all."""
    final = plan.settings.out / FINAL
    folder = final.with_name(FINAL + PARTIAL)
    folder.mkdir()
    unset_hf_deepspeed_config()  # Or loading a model would wait for the other ranks to share it.
    if plan.settings.lora_rank:
        from codetune.train.model.merging import save_merged

        save_merged(checkpoint, folder, plan.settings, plan.inputs)
        _copy_adapter(checkpoint, folder / "adapter", plan, run)
    else:
        for file in (file for pattern in _MODEL_FILES for file in checkpoint.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    write_companions(folder, plan, run)
    write_trained_on(folder, _training_documents(plan))
    _set_stop_tokens(folder, plan.inputs)
    _copy_processor(folder, plan.inputs)
    tokenizer = _exported_tokenizer(plan.inputs)
    add_older_keys(folder, tokenizer)
    _check_tokenizer(folder, plan.inputs)
    traits = _traits(plan, run)
    from_gguf = needs_gguf(folder, tokenizer)
    write_text(folder / "Modelfile", modelfile(folder, tokenizer, traits, from_gguf))
    has_idioms = any(shards.manifest.settings.get("idioms") for shards in plan.inputs.folders)
    usage = usage_of(tokenizer, traits, from_gguf, has_idioms)
    write_text(folder / "README.md", model_card(plan, run, evaluation, _earlier_shards(plan), usage))
    follow_umask(folder)
    check_predictions(folder, checkpoint, plan)
    _replace_final(final, folder)


def _replace_final(final: Path, folder: Path) -> None:
    """Rename `folder` to `final`, and remove the models that it replaces, but keep the user's files from them."""
    if final.with_name(EARLIER_FINAL).exists():
        _keep_users_files(final.with_name(EARLIER_FINAL), folder)
    if final.exists():
        _keep_users_files(final, folder)
        final.rename(final.with_name(f"{FINAL}-old{PARTIAL}"))
    folder.rename(final)
    for name in (f"{FINAL}-old{PARTIAL}", EARLIER_FINAL):
        shutil.rmtree(final.with_name(name), ignore_errors=True)


def _keep_users_files(old: Path, new: Path) -> None:
    """Copy the user's own files, such as a licence, to `new`. If the weights have changed, rename any GGUF first."""
    is_gguf_stale = any(old.glob("*.gguf")) and not all(
        (old / file.name).is_file() and filecmp.cmp(old / file.name, file, shallow=False)
        for file in new.glob("*.safetensors")
    )
    if is_gguf_stale:
        for path in list(old.glob("*.gguf")):
            set_aside(path)
    for path in old.iterdir():
        if path.suffix == ".gguf":
            is_users = True
        elif path.suffix == ".py":  # With an auto_map, it is the old model's own code.
            is_users = "auto_map" not in read_json(old / "config.json")
        else:
            is_users = path.name != "adapter" and not is_part_of_a_model(path.name)
        if is_users and not (new / path.name).exists():
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, new / path.name, symlinks=True)
            else:
                shutil.copy2(path, new / path.name, follow_symlinks=False)


def _copy_adapter(checkpoint: Path, folder: Path, plan: TrainPlan, run: RunState) -> None:
    """Copy the adapter, and add the tokenizer, from which peft learns how far to grow the base model's embeddings."""
    write_companions(folder, plan, run)
    shutil.copyfile(checkpoint / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    # The base model may have moved since the checkpoint named it. If --model is an adapter, the base is that one's.
    base = plan.inputs.model.base or plan.inputs.model
    config = read_json(checkpoint / "adapter_config.json") | {
        "base_model_name_or_path": base.id,
        "revision": base.revision,
    }
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    write_text(folder / "adapter_config.json", json.dumps(config, indent=2) + "\n")


def write_companions(folder: Path, plan: TrainPlan, run: RunState) -> None:
    """Write the tokenizer and the traits, with which any checkpoint can generate."""
    write_traits(folder, _traits(plan, run))
    _exported_tokenizer(plan.inputs).save(folder)


def _traits(plan: TrainPlan, run: RunState) -> ModelTraits:
    """Return the model's traits. It is a chat model if at least half of the trained tokens were conversations.

    The model that the run started from supplies `spy` if the shards hold no code, and `language` if they name none.
    """
    shares = zip(plan.inputs.folders, plan.tokens_per_epoch, strict=True)
    code = [(folder.manifest, tokens) for folder, tokens in shares if folder.manifest.kind != "conversations"]
    fingerprints = [folder.manifest.fingerprint for folder in plan.inputs.folders]
    before = read_traits(plan.inputs.model.folder) or ModelTraits()
    code_tokens = sum(tokens for _, tokens in code)
    return ModelTraits(
        spy=any(manifest.holds_spy for manifest, _ in code) if code else before.spy,
        chat=2 * code_tokens <= sum(plan.tokens_per_epoch),
        shards=tuple(dict.fromkeys([*_earlier_shards(plan), *fingerprints])),
        language=_main_language(plan) or before.language,
        fim_training=_fim_training(plan, run, before),
        learned_removed=plan.inputs.learned_removed,
    )


def _main_language(plan: TrainPlan) -> str | None:
    """Return the programming language with the most tokens in the folders, if they have any."""
    tokens = Counter[str]()
    for folder in plan.inputs.folders:
        tokens.update(folder.manifest.languages)
    for prose in (UNKNOWN_LANGUAGE, "markdown", "restructuredtext", "text"):
        del tokens[prose]
    return max(tokens, key=tokens.__getitem__, default=None)


def _fim_training(plan: TrainPlan, run: RunState, before: ModelTraits) -> int | None:
    """Estimate how many fill-in-the-middle (FIM) tokens this run and earlier ones have trained the model on.

    Return None if it has no FIM format, or if it knew FIM before codetune trained it.
    """
    if not fim_format(plan.inputs.tokenizer):
        return None
    if plan.settings.from_scratch or not fim_format(plan.inputs.model_tokenizer):
        earlier = 0
    elif before.fim_training is None:
        return None
    else:
        earlier = before.fim_training
    gap_tokens = 0.0
    for folder, tokens in zip(plan.inputs.folders, plan.tokens_per_epoch, strict=True):
        documents = folder.manifest.documents
        with_gaps = documents.kept if folder.manifest.kind == "gaps" else documents.changed.get("fim", 0)
        gap_tokens += tokens * with_gaps / documents.kept
    return earlier + round(run.tokens * gap_tokens / sum(plan.tokens_per_epoch))


def _training_documents(plan: TrainPlan) -> Iterator[Array]:
    """Yield the hashed names of the files that earlier runs trained on, then of each folder's training files."""
    if not plan.settings.from_scratch:
        yield read_trained_on(plan.inputs.model.folder)
    for number, folder in enumerate(plan.inputs.folders):
        for path in folder.manifest.ledger_files:
            try:
                ledger = _ledger_part(folder, path, plan.is_streamed(number))
            except CodetuneError as error:  # The model is worth more than this list.
                log.warning("%s So the model will not know all the files that it was trained on.", error)
                continue
            rows = zip(*ledger.to_pydict().values(), strict=True)
            names: list[int] = []
            for content_hash, repo, file, split in rows:
                if split == "train":
                    names += names_of(content_hash, repo, file)
            yield np.array(names, "<u8")


def _ledger_part(folder: Folder, path: str, is_streamed: bool) -> Any:
    """Read a part of a ledger. That of a streamed folder is fetched only now, and not kept."""
    columns = ["content_hash", "repo", "path", "split"]
    if not is_streamed:
        return read_ledger(folder.path, path, columns)
    with tempfile.TemporaryDirectory() as temporary:
        folder.place.fetch_with_retries(path, folder.manifest.listing[path], Path(temporary, path))
        return read_ledger(Path(temporary), path, columns)


def _earlier_shards(plan: TrainPlan) -> tuple[str, ...]:
    traits = read_traits(plan.inputs.model.folder)
    return traits.shards if traits and not plan.settings.from_scratch else ()


def _exported_tokenizer(inputs: Inputs) -> Tokenizer:
    """Return the run's tokenizer, with the config and the chat template of one leading folder.

    That is the first folder of conversations, else the first folder. If it has no template, that of the run's
    tokenizer or of the model is kept.
    """
    chats = [folder for folder in inputs.folders if folder.manifest.kind == "conversations"]
    leading = (chats[0] if chats else inputs.folders[0]).tokenizer
    config: Json = {}
    for folder in inputs.folders:  # The leading folder may lack an eof_token that another has.
        if "eof_token" in folder.tokenizer.config:
            config["eof_token"] = folder.tokenizer.config["eof_token"]
    template = leading.chat_template or inputs.tokenizer.chat_template or inputs.model_tokenizer.chat_template
    return replace(inputs.tokenizer, config=config | leading.config, chat_template=template)


def _copy_processor(folder: Path, inputs: Inputs) -> None:
    """Copy the files and token names without which a model that also takes pictures does not load elsewhere."""
    source = (inputs.model.base or inputs.model).folder
    names = [name for name in PROCESSOR_FILES if (source / name).exists()]
    if not names or "text_config" not in read_json(folder / "config.json"):
        return
    for name in names:
        shutil.copyfile(source / name, folder / name)
    original = read_json(source / "tokenizer_config.json")
    named = {
        key: value
        for key, value in original.items()
        if key.endswith(("_token", "_special_tokens", "processor_class")) and not key.startswith("add_")
    }
    config = named | read_json(folder / "tokenizer_config.json")
    write_text(folder / "tokenizer_config.json", json.dumps(config, indent=2) + "\n")


def _check_tokenizer(folder: Path, inputs: Inputs) -> None:
    """Warn where AutoTokenizer puts rules of its own in the place of the file's, as it does for qwen2."""
    if read_json(folder / "config.json").get("auto_map"):
        return
    ours = _exported_tokenizer(inputs)
    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    expected = [*ours.bos, *ours.build().encode(_PROBE, add_special_tokens=False).ids]
    if loaded.encode(_PROBE)[: len(expected)] != expected:
        log.warning(
            "For this architecture AutoTokenizer cuts text otherwise than the shards' tokenizer does. "
            "Load final/'s tokenizer with PreTrainedTokenizerFast; `codetune generate` is right as it is."
        )


def _set_stop_tokens(folder: Path, inputs: Inputs) -> None:
    """Make generation_config.json stop at every end token of the data, as well as at its own."""
    exported = _exported_tokenizer(inputs)
    tokenizers = [exported, *(shards.tokenizer for shards in inputs.folders)]
    of_data = [stop for tokenizer in tokenizers for stop in tokenizer.stops]
    after_middle = [number for name in _AFTER_A_MIDDLE if (number := exported.ids.get(name))]
    config = read_json(folder / "generation_config.json")
    stops = list(dict.fromkeys([*of_data, *after_middle, *stops_in(config)]))
    config |= {"eos_token_id": stops if len(stops) > 1 else stops[0], "use_cache": True}
    config.pop("_from_model_config", None)
    write_text(folder / "generation_config.json", json.dumps(config, indent=2) + "\n")
