"""The embedding rows of tokens that the model has not met: where they start, and how they learn faster.

They are a few rows of a large matrix, and an optimiser has one rate for a whole tensor. So after each step their
change is stretched. AdamW's change is proportional to its rate, which makes that the same as a rate of their own,
while the model and its checkpoints stay plain.
"""

import logging
from typing import Any

import torch

from codetune.train import compat
from codetune.train.data.inputs import Inputs
from codetune.train.distributed import partitions
from codetune.train.plan import TrainPlan

log = logging.getLogger(__name__)

# The default peak rate, as a share of a typical weight in the old rows, whose size varies much between models.
_RATE_BY_SIZE = 0.04
_STEP_BETWEEN_SAMPLED_ROWS = 8


def grow_embeddings(model: Any, inputs: Inputs) -> None:
    """Add a row for each new token: the mean of the rows of the text that it stands for. Old rows are not touched.

    Two spellings are averaged, the text with and without its outer spaces, since SPy (compacted Python) writes its
    placeholder tokens without spaces around them.
    """
    if model.get_input_embeddings().num_embeddings < inputs.tokenizer.size:
        model.resize_token_embeddings(inputs.tokenizer.size, mean_resizing=False)
    if not inputs.new_ids:
        return
    tensors = [layer.weight for layer in embedding_layers(model)]
    bias = getattr(model.get_output_embeddings(), "bias", None)
    if bias is not None:
        tensors.append(bias)
    spellings = _old_spellings(inputs)
    for tensor in tensors:
        with torch.no_grad(), partitions.gathered(tensor):
            for new_id, forms in spellings.items():
                means = [tensor[old_ids].float().mean(dim=0) for old_ids in forms]
                tensor[new_id] = sum(means) / len(means)


def _old_spellings(inputs: Inputs) -> dict[int, list[list[int]]]:
    """Return for each new id the model's own ids for its text, with and without the outer spaces."""
    stands_for: dict[str, str] = {}
    for folder in inputs.folders:
        stands_for |= folder.manifest.tokenizer.added_tokens
    known = inputs.model_tokenizer.build()
    spellings = {}
    for token, new_id in inputs.tokenizer.ids.items():
        if new_id in inputs.new_ids:
            text = stands_for.get(token, token)
            forms = (text, text.strip(" ") or text)  # A text of spaces alone stays as it is.
            # A text that gives no ids takes row 0, since a mean needs at least one row.
            spellings[new_id] = [known.encode(form, add_special_tokens=False).ids or [0] for form in forms]
    return spellings


def embedding_layers(model: Any) -> list[Any]:
    """Return the input layer, and the head unless it shares those weights. Under LoRA they are the frozen ones."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings, head = (getattr(layer, "original_module", layer) for layer in layers)
    return [embeddings] if head.weight is embeddings.weight else [embeddings, head]


class NewTokenRate:
    """Gives new rows their own rate. Create it before a checkpoint is loaded, since the rate depends on the weights."""

    def __init__(self, model: Any, plan: TrainPlan) -> None:
        new_ids = plan.inputs.new_ids
        usual_rate = plan.learning_rate
        self._model = model
        self._is_lora = bool(plan.settings.lora_rank)
        self._zero = plan.hardware.zero
        # peft keeps the rows that it trains in a matrix of their own.
        self._rows = slice(None) if self._is_lora else slice(new_ids.start, new_ids.stop)
        count = len(compat.trainable_token_ids(model) if self._is_lora else new_ids)
        self._before: dict[Any, torch.Tensor] = {}  # For each matrix, its new rows before the current step.
        self._stretch = 1.0
        if count and usual_rate:
            rate = _rate(model, plan)
            self._stretch = rate / usual_rate
            log.info("The model gets %d new tokens, which learn at a rate of up to %.2g.", count, rate)

    def start(self) -> None:
        """Note the rows as they are. This must come after DeepSpeed's start and the loading of a checkpoint."""
        if self._stretch == 1:
            return
        if self._is_lora:
            matrices = compat.trainable_token_rows(self._model)
        else:
            matrices = [layer.weight for layer in embedding_layers(self._model)]
        self._before = {matrix: partitions.exact_rows(matrix, self._rows, self._zero) for matrix in matrices}

    def after_step(self) -> None:
        """Stretch the change that the optimiser has just made to the new rows."""
        for matrix, rows in self._before.items():
            change = partitions.exact_rows(matrix, self._rows, self._zero) - rows
            rows.add_(change, alpha=self._stretch)
            partitions.set_exact_rows(matrix, self._rows, rows, self._zero)


def _rate(model: Any, plan: TrainPlan) -> float:
    """Return --new-token-rate, or else a share of the old rows' standard deviation, but at least the usual rate."""
    if plan.settings.new_token_rate is not None:
        return plan.settings.new_token_rate
    deviations = []
    for layer in embedding_layers(model):
        with partitions.gathered(layer.weight):
            old_rows = layer.weight.detach()[: plan.inputs.new_ids.start]
            deviations.append(float(old_rows[::_STEP_BETWEEN_SAMPLED_ROWS].float().std()))
    to_one_digit = float(f"{_RATE_BY_SIZE * min(deviations):.1g}")
    return max(to_one_digit, plan.learning_rate)
