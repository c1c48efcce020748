"""Checks that an exported model predicts what the model in training did."""

import logging
import math
from pathlib import Path

import numpy as np
import torch

from codetune.errors import CodetuneError, first_line
from codetune.models.files import find_model
from codetune.models.loading import load_pretrained
from codetune.shards.reader import Row, SplitReader
from codetune.train.data.batches import Batch, make_batch
from codetune.train.data.inputs import Inputs
from codetune.train.model.build import is_quantized
from codetune.train.plan import TrainPlan

log = logging.getLogger(__name__)

_TOKENS = 64
# How far two losses may lie apart, in nats or as a share of the larger.
_IN_FP32 = 0.005
_IN_HALF_PRECISION = 0.1
_AFTER_QLORA = 0.5  # The adapter was trained on rounded weights, and is merged into exact ones.


def sample_batch(inputs: Inputs) -> Batch:
    """Return the start of the first training row, as one piece."""
    folder = inputs.folders[0]
    length = min(_TOKENS, inputs.seq_length)
    tokens = np.resize(SplitReader(folder.path, folder.manifest, "train").row(0, 0).tokens, length)
    return make_batch([Row(tokens, np.array([length]), None)], False)


@torch.no_grad()
def check_predictions(folder: Path, plan: TrainPlan, expected: float) -> None:
    """The weights are mapped from their files and run on the CPU, since the run may still fill the card."""
    model = load_pretrained(
        find_model(str(folder)), dtype="auto", trust_remote_code=plan.settings.trust_remote_code
    )
    ids = torch.as_tensor(sample_batch(plan.inputs).tokens, dtype=torch.long)[None]
    try:
        found = float(model(input_ids=ids, labels=ids, use_cache=False).loss)
    except (RuntimeError, ValueError) as error:  # Some models' kernels run only on a GPU.
        log.warning("The export cannot run on the CPU (%s), so it was not checked.", first_line(error))
        return
    if is_quantized(plan.settings, plan.inputs):
        tolerance = _AFTER_QLORA
    else:
        tolerance = _IN_FP32 if plan.hardware.precision == "fp32" else _IN_HALF_PRECISION
    if not math.isclose(found, expected, rel_tol=tolerance, abs_tol=tolerance):
        raise CodetuneError(
            f"The export has a loss of {found:.3f} where the trained model had {expected:.3f}, so it stays in "
            f"{folder}. Nothing is lost: pass the run's last checkpoint as --model."
        )
