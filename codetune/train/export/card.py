"""final/README.md: how to run the model, and what it was trained on."""

import math
import shlex
from pathlib import Path
from typing import Any

from codetune.markdown import code, table
from codetune.models.runs import RunState
from codetune.models.tokenizer import Tokenizer
from codetune.models.traits import ModelTraits
from codetune.models.upgrade import KEPT_WAYS
from codetune.shards.card import sources_table
from codetune.train.plan import TrainPlan

_SPY = """
The model reads and writes SPy, a form of Python in fewer tokens, which the runtimes below pass on as it is. So put
`codetune serve --model . --backend http://127.0.0.1:8080` between llama.cpp or vLLM and your editor.
"""
_IDIOMS = """
This model's idioms may keep the converter from recognising its tokenizer. Then put the `chkhsh` that it prints in the
place of the base model's, in its `get_vocab_base_pre`. llama.cpp may cut overlapping idioms otherwise than training
did, which `codetune serve --backend` avoids.
"""
_LEARNED_REMOVED = """\
**Removed data.** The model that this one started from learned from documents that have since been removed or have
opted out. They are not in the newest shards below, but these weights may still hold them.

"""
_USAGE = """\
## Use

Run these commands in this folder.

```sh
codetune generate --model . --prompt {prompt}
codetune serve --model .
```
{spy}
llama.cpp, with the converter of its own source tree:

```sh
python llama.cpp/convert_hf_to_gguf.py . --outfile model.gguf
llama-server --model model.gguf --port 8080{stop}
```
{idioms}
vLLM:

```sh
vllm serve . --host 127.0.0.1 --port 8080
```

Ollama{ollama}:

```sh
ollama create tuned
```

Continue's `config.yaml`, for `codetune serve`:

```yaml
models:
  - name: tuned
    provider: openai
    model: tuned
    apiBase: http://127.0.0.1:8012/v1
    roles: [{roles}]
```

Tabby's `config.toml`:

```toml
{tabby}
```
"""
_TABBY = """\
[model.{0}.http]
kind = "openai/{0}"
model_name = "tuned"
api_endpoint = "http://127.0.0.1:8012/v1"
api_key = ""\
"""


def usage_of(tokenizer: Tokenizer, traits: ModelTraits, needs_gguf: bool, has_idioms: bool) -> str:
    """Return the card's section on running the model. llama.cpp stops at EOS, and can be told of one more token."""
    end_token = tokenizer.config.get("eot_token" if traits.chat else "eof_token")
    stop = None
    if end_token != tokenizer.config.get("eos_token"):
        stop = tokenizer.ids.get(end_token or "")
    return _USAGE.format(
        prompt=shlex.quote(traits.example_prompt),
        spy=_SPY if traits.spy else "",
        idioms=_IDIOMS if has_idioms else "",
        stop="" if stop is None else f" --override-kv tokenizer.ggml.eot_token_id=int:{stop}",
        ollama=", once `model.gguf` is there" if needs_gguf else "",
        roles="chat" if traits.chat else "autocomplete",
        tabby=_TABBY.format("chat" if traits.chat else "completion"),
    )


def model_card(
    plan: TrainPlan, run: RunState, evaluation: dict[str, Any], earlier: tuple[str, ...], usage: str
) -> str:
    """Return the text of README.md. `earlier` has the fingerprints of the folders that earlier runs trained on."""
    model = plan.inputs.model
    is_from_hub = bool(model.revision)
    base = f"base_model: {model.id}\n" if is_from_hub and not plan.settings.from_scratch else ""
    name = model.id if is_from_hub else Path(model.id).name
    start = "with the architecture of" if plan.settings.from_scratch else "from"
    warnings = ""
    if evaluation.get("eval_loss", 0) > evaluation.get("eval_loss_before", math.inf):
        warnings = (
            f"**Tuning did not help.** The validation loss rose from {evaluation['eval_loss_before']:.4f} to "
            f"{evaluation['eval_loss']:.4f}, so prefer the base model.\n\n"
        )
    if plan.inputs.learned_removed:
        warnings += _LEARNED_REMOVED
    sources = [source for folder in plan.inputs.folders for source in folder.manifest.sources]
    return f"""---
library_name: transformers
{base}tags:
- codetune
---

# {code(plan.settings.run_name or name)}, trained with codetune

{warnings}Trained {start} {code(name)}. The licences and terms of the data below may apply to these weights.

{usage}
## Data

{_data_table(plan, earlier)}

{sources_table(sources)}

## Training

{_training_table(run, evaluation)}
"""


def _data_table(plan: TrainPlan, earlier_fingerprints: tuple[str, ...]) -> str:
    total = sum(plan.tokens_per_epoch)
    rows = [
        (
            code(folder.label),
            ", ".join(code(source.name) for source in folder.manifest.sources),
            f"{tokens / total:.1%}",
            f"`{folder.manifest.fingerprint}`",
        )
        for folder, tokens in zip(plan.inputs.folders, plan.tokens_per_epoch, strict=True)
    ]
    rows += [("An earlier run's", "", "", f"`{fingerprint}`") for fingerprint in earlier_fingerprints]
    return table(["Folder", "Sources", "Share of tokens", "Fingerprint"], rows)


def _training_table(run: RunState, evaluation: dict[str, Any]) -> str:
    """Return the run's length, figures and settings, without those that are internal or shown elsewhere in the card."""
    left_out = ("step", "shards", "model", "base", "config", *KEPT_WAYS)
    facts: dict[str, Any] = {"steps": run.step, "tokens": run.tokens, "best_step": run.best_step}
    facts |= {key: value for key, value in (evaluation | run.identity).items() if key not in left_out}
    rows = [(code(key), code(value)) for key, value in facts.items() if value not in (None, [])]
    return table(["Name", "Value"], rows)
