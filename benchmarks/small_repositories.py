"""How long and how fast to train on a small repository: `python -m benchmarks.small_repositories [NAME ...]`.

Each run tunes SmolLM2-135M on one repository. It is scored on that repository's held-out files, which shows what it
learned, and on a file of another project, which shows the harm. A finished run is not repeated. Needs npm.
"""

import json
import shutil
import sys
from pathlib import Path

from benchmarks.corpus import SMOLLM2, WORK, from_npm, from_pypi
from codetune.evaluate import EvaluateSettings, evaluate
from codetune.preprocess import PreprocessSettings, preprocess
from codetune.train import TrainSettings, train

FOLDER = WORK / "small-repositories"
# Rows in a step, epochs, and the peak rate.
RUNS = [(1, 3, 1e-4), (1, 1, 1e-4), (1, 3, 3e-5), (1, 1, 3e-5), (16, 1, 5e-5)]


def sources() -> dict[str, tuple[Path, Path]]:
    """Return each repository's code, and a file of another project in the same language."""
    return {
        "immer": (
            from_npm("immer@10.1.1") / "src",
            from_npm("zod@3.25.76") / "src/v3/ZodError.ts",
        ),
        "wsproto": (
            from_pypi("wsproto==1.2.0") / "wsproto",
            from_pypi("itsdangerous==2.2.0") / "itsdangerous/signer.py",
        ),
    }


def bits_per_byte(model: str, dataset: Path) -> float:
    return evaluate(EvaluateSettings(model=model, dataset=str(dataset)))[0].bits_per_byte


def measure(name: str, source: Path, other_file: Path) -> None:
    shards = FOLDER / f"{name}-shards"
    layout = {"spy": False, "repo_context": True, "hold_out_by": "file", "validation_size": 3}
    preprocess(PreprocessSettings(dataset=str(source), out=shards, **layout))
    print(name, "base", bits_per_byte(SMOLLM2, shards), bits_per_byte(SMOLLM2, other_file), flush=True)
    for rows, epochs, rate in RUNS:
        run = FOLDER / f"{name}-{rows}-{epochs}-{rate}"
        figures = FOLDER / f"{run.name}.json"
        if not figures.exists():
            schedule = {"global_batch": rows, "epochs": epochs, "learning_rate": rate}
            result = train(TrainSettings(shards=str(shards), out=run, overwrite=True, **schedule))
            scores = [bits_per_byte(str(run), dataset) for dataset in (shards, other_file)]
            figures.write_text(json.dumps({"steps": result.steps, "tokens": result.tokens, "scores": scores}))
            shutil.rmtree(run)
        print(run.name, figures.read_text(), flush=True)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, paths in sources().items():
        if name in sys.argv[1:] or len(sys.argv) == 1:
            measure(name, *paths)
