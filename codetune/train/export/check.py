"""Checks that an exported model predicts what the model in training did."""

import logging
from pathlib import Path

import numpy as np
import torch

from codetune.errors import CodetuneError, first_line
from codetune.models.files import find_model
from codetune.models.loading import load_pretrained
from codetune.models.runs import read_state
from codetune.shards.reader import Row, SplitReader
from codetune.train.data.batches import Batch, make_batch
from codetune.train.data.inputs import Inputs
from codetune.train.distributed.hardware import ram_bytes
from codetune.train.model.build import is_quantized
from codetune.train.plan import TrainPlan

log = logging.getLogger(__name__)

_TOKENS = 64
# How far a token's loss may be from the trained model's, in nats on average.
_IN_FP32 = 0.01
_IN_HALF_PRECISION = 0.4
_AFTER_QLORA = 1.5  # The adapter was trained on rounded weights, and is merged into exact ones.


def sample_batch(inputs: Inputs) -> Batch:
    """Return the start of the first training row, as one piece."""
    folder = inputs.folders[0]
    length = min(_TOKENS, inputs.seq_length)
    first_row = SplitReader(folder.path, folder.manifest, "train").row(shard=0, number=0)
    tokens = np.resize(first_row.tokens, length)  # Repeats a row that is too short.
    return make_batch([Row(tokens, np.array([length]), mask=None)], cross_document_attention=False)


def token_losses(logits: torch.Tensor, ids: torch.Tensor) -> list[float]:
    """Return the loss of each token but the first, for a batch of one row."""
    losses = torch.nn.functional.cross_entropy(logits[0, :-1].float(), ids[0, 1:].long(), reduction="none")
    return list(losses.tolist())


def check_predictions(folder: Path, checkpoint: Path, plan: TrainPlan) -> None:
    """Refuse an export that is far from the trained model, or much nearer to the model before training."""
    state = read_state(checkpoint)
    if not (state and state.sample_losses):  # The checkpoint is from a release that stored none.
        return
    found = _losses_of_export(folder, plan)
    if found is None:
        return
    if is_quantized(plan.settings, plan.inputs):
        tolerance = _AFTER_QLORA
    else:
        tolerance = _IN_FP32 if plan.hardware.precision == "fp32" else _IN_HALF_PRECISION
    from_trained = _distance(found, state.sample_losses)
    # `first_losses` are from before training. Rounding adds to both distances alike, so a small margin is enough.
    is_untrained = (
        bool(state.first_losses) and from_trained > 2 * _distance(found, state.first_losses) + _IN_FP32
    )
    if is_untrained or not from_trained <= tolerance:  # Written with `not`, so that NaN is refused too.
        raise CodetuneError(
            f"The export's predictions differ from the trained model's by {from_trained:.3f} nats a token, so it "
            f"stays in {folder}. Nothing is lost: pass {checkpoint} as --model."
        )


@torch.no_grad()
def _losses_of_export(folder: Path, plan: TrainPlan) -> list[float] | None:
    """Run the export on the CPU, since the run may still fill the card. Return None if that cannot be done."""
    files = find_model(str(folder))
    # Weights are mapped from their files, but experts are stacked in memory as they load.
    has_experts = "num_experts_per_tok" in files.config.get("text_config", files.config)
    if has_experts and sum(file.stat().st_size for file in folder.glob("*.safetensors")) > ram_bytes() / 3:
        log.warning("The export's experts are too large for this machine's RAM, so it was not checked.")
        return None
    model = load_pretrained(files, dtype="auto", trust_remote_code=plan.settings.trust_remote_code)
    ids = torch.as_tensor(sample_batch(plan.inputs).tokens, dtype=torch.long)[None]
    try:
        return token_losses(model(input_ids=ids, use_cache=False).logits, ids)
    except (RuntimeError, ValueError) as error:  # Some models' kernels run only on a GPU.
        log.warning("The export cannot run on the CPU (%s), so it was not checked.", first_line(error))
        return None


def _distance(losses: list[float], others: list[float]) -> float:
    return float(np.abs(np.subtract(losses, others)).mean())
