"""Each patch to another library has its effect."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from codetune.train.step.loss import _add_product
from codetune.train.trainer import ShardTrainer


def test_checkpointed_layers_keep_no_casts_of_their_weights(train, other_model, monkeypatch):
    casts, alive = [], []

    class CountingCasts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default and result.shape == (40, 32):
                casts.append(weakref.ref(result.untyped_storage()))
                alive.append(sum(cast() is not None for cast in casts))
            return result

    def counted(*arguments, **more):
        with CountingCasts():
            return compute_loss(*arguments, **more)

    compute_loss = ShardTrainer.compute_loss
    monkeypatch.setattr(ShardTrainer, "compute_loss", counted)
    model = other_model(num_hidden_layers=6, intermediate_size=40)
    train(
        "--model",
        model,
        "--precision",
        "bf16",
        "--gradient-checkpointing",
        "--max-steps",
        1,
        "--global-batch",
        2,
    )
    assert len(casts) == 12
    assert max(alive) <= 2


def test_a_trainer_that_ignores_the_accumulation_is_refused(attempt_training, monkeypatch):
    samples = ShardTrainer.get_batch_samples
    monkeypatch.setattr(
        ShardTrainer, "get_batch_samples", lambda own, rows, _, device: samples(own, rows, 1, device)
    )
    attempt_training("--max-steps", 1).refused("transformers", "constraints.txt")


def test_the_heads_gradient_stays_within_fp16():
    slope, hidden = (
        torch.ones(1024, 3, dtype=torch.float16),
        torch.full((1024, 2), 200.0, dtype=torch.float16),
    )
    total = torch.zeros(3, 2)
    _add_product(total, slope, hidden)
    assert total.tolist() == [[1024 * 200.0] * 2] * 3
