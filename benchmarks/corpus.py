"""The benchmark corpus: every non-empty .py file of ten pinned wheels, downloaded once into benchmarks/work/."""

import ast
import functools
import importlib.util
import json
import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

WORK = Path(__file__).parent / "work"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
MODELS = {"SmolLM2": SMOLLM2, "gpt2": "openai-community/gpt2", "pythia": "EleutherAI/pythia-70m"}
WHEELS = {
    "corpus": "django==5.1.4 scrapy==2.12.0 networkx==3.4.2 timm==1.0.12 celery==5.4.0 "
    "sphinx==8.1.3 rich==13.9.4 paramiko==3.5.0 nltk==3.9.1 twisted==24.11.0",
    "unseen": "flask==3.1.0 httpx==0.28.1 click==8.1.7 jinja2==3.1.4 pytest==8.3.4 "
    "boltons==24.1.0 arrow==1.3.0 tqdm==4.67.1 marshmallow==3.23.1 gunicorn==23.0.0",
    # These were first published after SmolLM2's code was gathered.
    "newer": "mcp==1.9.0 pydantic-ai-slim==0.2.0 smolagents==1.15.0 openai-agents==0.0.14 docling-core==2.30.0 "
    "markitdown==0.1.1 fastmcp==2.3.0 browser-use==0.1.48 graphiti-core==0.11.6 mem0ai==0.1.99",
}


@functools.cache
def files(name="corpus"):
    """Records with content, repo and path."""
    folder, wheels = WORK / name, WHEELS[name].split()
    if len(list(folder.glob("*.whl"))) < len(wheels):
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        subprocess.run([*download, *wheels], check=True)
    records = []
    for wheel in sorted(folder.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            for path in sorted(archive.namelist()):
                if path.endswith(".py") and (data := archive.read(path)):
                    text = importlib.util.decode_source(data)
                    records.append({"content": text, "repo": wheel.name.split("-")[0].lower(), "path": path})
    return records


def texts(name="corpus"):
    return [record["content"] for record in files(name)]


def parquet(name="corpus", copies=1):
    """A folder with one file for each copy. Copies differ in a first-line comment, so none is a duplicate."""
    folder = WORK / f"{name}-{copies}x"
    folder.mkdir(parents=True, exist_ok=True)
    for copy in range(copies):
        if not (path := folder / f"{copy}.parquet").exists():
            comment = f"# copy {copy}\n" if copies > 1 else ""
            records = [record | {"content": comment + record["content"]} for record in files(name)]
            pq.write_table(pa.Table.from_pylist(records), path, row_group_size=200)
    return folder


def with_qwens_pattern():
    """A folder with SmolLM2's vocabulary under Qwen2.5-Coder's normaliser and pattern."""
    from huggingface_hub import snapshot_download
    from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    folder = WORK / "qwens-pattern"
    snapshot_download(SMOLLM2, allow_patterns=["config.json", "tokenizer_config.json"], local_dir=folder)
    tokenizer = Tokenizer.from_pretrained(SMOLLM2)
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def pairs(count=400):
    """A JSONL file of short functions, each with its docstring as the prompt."""
    found = {}
    for record in files():
        for node in ast.parse(record["content"]).body:
            if isinstance(node, ast.FunctionDef) and node.body[1:] and (prompt := ast.get_docstring(node)):
                node.body, node.decorator_list = node.body[1:], []
                if 30 < len(prompt) < 300 and len(function := ast.unparse(node)) < 500:
                    found[prompt] = {"prompt": prompt, "completion": function}
    chosen = random.Random(0).sample(list(found.values()), count)
    (path := WORK / f"pairs-{count}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in chosen))
    return path


def from_npm(package: str) -> Path:
    folder = WORK / package
    if not folder.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["npm", "pack", "--silent", package], cwd=WORK, text=True)
        shutil.unpack_archive(WORK / archive.strip(), folder)
    return folder / "package"


def from_pypi(package: str) -> Path:
    folder = WORK / package
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, package], check=True)
    return folder
