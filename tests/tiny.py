"""Tiny tokenizers, models and corpora, and a way to read a folder with pyarrow alone."""

import json
import random
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

EOS = "<|endoftext|>"
WORDS = ["item", "total", "name", "value", "count", "path", "data", "result", "index", "size"]


def program(number, functions=None):
    """A small Python file, different for each number."""
    chance = random.Random(number)
    parts = [f'"""Module {number}."""\n\nimport os\n']
    for index in range(functions or chance.randint(1, 4)):
        a, b, c = chance.sample(WORDS, 3)
        parts.append(
            f"\n\ndef {a}_{index}({b}, {c}=None):\n    # Add up the {a}.\n"
            f"    if {c} is not None and {b} >= {chance.randint(0, 999)}:\n"
            f"        return [{a} * 2 for {a} in {b}]\n    return os.path.join({b}, '{c}')\n"
        )
    return "".join(parts)


def write_jsonl(path, records):
    records = [{"content": record} if isinstance(record, str) else record for record in records]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def write_tree(files, root="."):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def git(folder, *arguments):
    Path(folder).mkdir(parents=True, exist_ok=True)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", *author, *arguments], cwd=folder, text=True).strip()


def byte_level(special=(EOS, "<|im_start|>", "<|im_end|>"), size=400):
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(map(program, range(50)), trainer)
    return tokenizer


def sentencepiece(legacy):
    """As Llama 2's: a space is ▁, one is put before the text, and unknown characters become bytes."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{n:02X}>" for n in range(256)),
        "▁",
        *map(chr, range(33, 127)),
        "▁a",
    ]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def save_tokenizer(folder, tokenizer, **config):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def save_model(folder, tokenizer_folder, kind="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    size = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json")).get_vocab_size()
    shape = {"vocab_size": size, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 256}
    shape |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "tie_word_embeddings": True}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | changes)).save_pretrained(folder)
    for file in tokenizer_folder.glob("tokenizer*.json"):
        (folder / file.name).write_bytes(file.read_bytes())
    return folder


class Folder:
    """A shard folder, read as another team would: with none of codetune's code."""

    def __init__(self, path):
        self.path = Path(path)
        self.manifest = json.loads((self.path / "manifest.json").read_text())
        self.ledger = [
            row for file in sorted(self.path.glob("documents/*")) for row in pq.read_table(file).to_pylist()
        ]
        self.kept = [row for row in self.ledger if row["dropped"] is None]
        self.dropped = self.manifest["documents"]["dropped"]
        self.changed = self.manifest["documents"]["changed"]
        self.tokenizer = Tokenizer.from_file(str(self.path / "tokenizer/tokenizer.json"))
        self.shards = {
            name: [
                pa.ipc.open_file(pa.py_buffer((self.path / s["path"]).read_bytes())).read_all().to_pylist()
                for s in split["shards"]
            ]
            for name, split in self.manifest["splits"].items()
        }

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def rows(self, split="train"):
        return [row for shard in self.shards[split] for row in shard]

    def pieces(self, document, column="input_ids"):
        shards = self.shards[document["split"]]
        return [
            shards[p["shard"]][p["row"]][column][p["start"] : p["start"] + p["length"]]
            for p in document["pieces"]
        ]

    def ids(self, document, column="input_ids"):
        return [value for piece in self.pieces(document, column) for value in piece]

    def texts(self):
        """Each kept document's stored text, without its EOS."""
        return [self.tokenizer.decode(self.ids(row)[:-1], skip_special_tokens=False) for row in self.kept]

    def files(self):
        return {str(p.relative_to(self.path)): p.read_bytes() for p in self.path.rglob("*") if p.is_file()}
