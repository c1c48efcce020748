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


def grow_embeddings(model: Any, inputs: Inputs) -> None:
    """Add a row for each new token: the mean of the rows of the text that it stands for. Old rows are not touched.

    The text counts once as it is and once without its outer spaces, since SPy has none around its placeholders.
    """
    if model.get_input_embeddings().num_embeddings < inputs.tokenizer.size:
        model.resize_token_embeddings(inputs.tokenizer.size, mean_resizing=False)
    if not inputs.new_ids:
        return
    stands_for = {
        added: text
        for folder in inputs.folders
        for added, text in folder.manifest.tokenizer.added_tokens.items()
    }
    known = inputs.model_tokenizer.build()
    texts = {
        new_id: stands_for.get(token, token)
        for token, new_id in inputs.tokenizer.ids.items()
        if new_id in inputs.new_ids
    }
    parts = {
        number: [
            known.encode(form, add_special_tokens=False).ids or [0]
            for form in (text, text.strip(" ") or text)
        ]
        for number, text in texts.items()
    }
    bias = getattr(model.get_output_embeddings(), "bias", None)
    for tensor in [*(layer.weight for layer in embedding_layers(model)), *([] if bias is None else [bias])]:
        with torch.no_grad(), partitions.gathered(tensor):
            for number, forms in parts.items():
                tensor[number] = sum(tensor[ids].float().mean(dim=0) for ids in forms) / len(forms)


def embedding_layers(model: Any) -> list[Any]:
    """Return the input layer, and the head unless it shares those weights. Under LoRA they are the frozen ones."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    embeddings, head = (getattr(layer, "original_module", layer) for layer in layers)
    return [embeddings] if head.weight is embeddings.weight else [embeddings, head]


class NewTokenRate:
    """Gives new rows their own rate. It is made from the base's weights, so that a resumed run gets the same rate."""

    def __init__(self, model: Any, plan: TrainPlan) -> None:
        new = plan.inputs.new_ids
        usual = plan.learning_rate
        self._model = model
        self._is_lora = bool(plan.settings.lora_rank)
        self._zero = plan.hardware.zero
        # peft keeps the rows that it trains in a matrix of their own.
        self._rows = slice(None) if self._is_lora else slice(new.start, new.stop)
        count = len(compat.trainable_token_ids(model) if self._is_lora else new)
        self._before: dict[Any, torch.Tensor] = {}
        self._stretch = 1.0
        if count and usual:
            rate = _rate(model, plan)
            self._stretch = rate / usual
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
        for matrix, rows in self._before.items():
            rows.add_(partitions.exact_rows(matrix, self._rows, self._zero) - rows, alpha=self._stretch)
            partitions.set_exact_rows(matrix, self._rows, rows, self._zero)


def _rate(model: Any, plan: TrainPlan) -> float:
    settings = plan.settings
    sizes = []
    if settings.new_token_rate is not None:
        return settings.new_token_rate
    for layer in embedding_layers(model):
        with partitions.gathered(layer.weight):
            sizes.append(float(layer.weight.detach()[: plan.inputs.new_ids.start : 8].float().std()))
    return max(float(f"{_RATE_BY_SIZE * min(sizes):.1g}"), plan.learning_rate)
