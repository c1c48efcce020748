"""The choices that a GPU gets, on a CPU that passes for an H100 and has a plain kernel for flash attention."""

import dataclasses
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from codetune.train import TrainSettings
from codetune.train import train as train_function
from codetune.train.distributed import gpus
from codetune.train.step import attention, compile
from tests import tiny
from tests.conftest import thorough
from tests.train.conftest import Run, execution
from tests.train.step.flash import Flash

pytestmark = pytest.mark.slow

H100 = gpus.Card("NVIDIA H100 80GB HBM3", (9, 0))
STEPS = ("--max-steps", 3)


@pytest.fixture(scope="module")
def kernel():
    flash = Flash()
    yield flash
    flash.library._destroy()


@pytest.fixture
def h100(kernel, monkeypatch):
    monkeypatch.setattr(gpus, "find_card", lambda: H100)
    kernel.calls, kernel.fault = [], None
    return kernel


@pytest.fixture
def exact(h100, monkeypatch):
    """The plain kernel also takes fp32, in which results can be compared closely."""
    backends = [
        dataclasses.replace(one, why_unavailable=lambda *_: None) if one.name == "varlen" else one
        for one in attention.BACKENDS
    ]
    monkeypatch.setattr(attention, "BACKENDS", backends)
    return h100


@pytest.fixture
def beside_dense(attempt_training, monkeypatch):
    """Trains, checks the run against one with the model's own attention and loss, and returns its notes."""

    def run(*flags, **more):
        notes = attempt_training(*STEPS, *flags, **more).ok().err
        with monkeypatch.context() as patch:
            patch.setattr(attention, "BACKENDS", [])
            patch.setattr("codetune.train.step.probe.linear_head", lambda model: None)
            plain = attempt_training(*STEPS, *flags, "--no-compile", out="dense", **more).ok().err
        assert "with a dense mask" in plain
        assert "own loss" in plain
        Run("run").assert_like(Run("dense"), tolerance=2e-4)
        return notes

    return run


@pytest.mark.parametrize(
    ("kind", "changes", "window"),
    [
        ("llama", {}, -1),
        ("mistral", {"sliding_window": 8}, 7),
        ("granite", {"attention_multiplier": 0.9}, -1),
    ],
)
def test_varlen_gives_the_models_own_steps(exact, beside_dense, other_model, kind, changes, window):
    beside_dense("--model", other_model(kind, initializer_range=0.2, **changes))
    assert execution()["attention"] == "varlen"
    assert execution()["fused_loss"]
    assert exact.calls[-1][2] == window


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("llama", {"attention_dropout": 0.01}, "dropout"),
        ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 50.0}, "a soft cap"),
        ("gpt_oss", {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1}, "sinks"),
    ],
)
def test_a_model_that_needs_more_than_varlen_has_does_not_get_it(
    h100, attempt_training, other_model, kind, changes, words
):
    notes = attempt_training("--model", other_model(kind, **changes), "--precision", "bf16", *STEPS).ok().err
    assert f"Not varlen: the model's attention has {words}." in notes
    assert (execution()["attention"] == "per_piece") == (kind == "llama")
    assert not h100.calls


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("leak", "pieces can see each other"),
        ("backward", "its gradients are not"),
        ("window", "its sliding window is not"),
        ("crash", "it failed with RuntimeError: FlashAttention only"),
    ],
)
def test_a_wrong_kernel_costs_only_speed(exact, beside_dense, other_model, fault, words):
    exact.fault = fault
    notes = beside_dense("--model", other_model("mistral", sliding_window=None if fault == "leak" else 20))
    assert execution()["attention"] == "per_piece"
    assert f"Not varlen: {words}" in notes


@pytest.mark.parametrize(
    ("card", "precision", "words"),
    [(H100, "fp32", "half precision"), (gpus.Card("Tesla T4", (7, 5)), "bf16", "a GPU of the Ampere")],
)
def test_varlen_needs_ampere_and_half_precision(h100, attempt_training, monkeypatch, card, precision, words):
    monkeypatch.setattr(gpus, "find_card", lambda: card)
    notes = attempt_training("--precision", precision, "--max-steps", 1).ok().err
    assert f"varlen, flash_attention_2: it needs {words}" in notes
    assert not h100.calls


def test_cudnn_is_kept_out_of_attention_piece_by_piece(train, monkeypatch):
    honest, allowed = attention.sdpa_attention_forward, set()

    def watched(*args, **kwargs):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return honest(*args, **kwargs)

    monkeypatch.setattr(attention, "sdpa_attention_forward", watched)
    train("--max-steps", 1)
    assert allowed == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_varlen_traces_whole_on_cuda_tensors():
    from torch._subclasses import FakeTensorMode

    graphs, varlen = [], next(one for one in attention.BACKENDS if one.name == "varlen")

    def attend(query, key, offsets):
        return varlen.kernel(
            None, query, key, key, None, cu_seq_lens_q=offsets, max_length_q=64, sliding_window=9
        )[0]

    with FakeTensorMode():
        query, key = (torch.empty(1, heads, 128, 16, device="cuda", dtype=torch.bfloat16) for heads in (4, 2))
        compiled = torch.compile(
            attend, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
        )
        output = compiled(query, key, torch.empty(5, dtype=torch.int32, device="cuda"))
    assert (output.shape, output.device.type) == ((1, 128, 4, 16), "cuda")
    (call,) = (node for node in graphs[0].graph.nodes if "_varlen_attn" in str(node.target))
    assert call.args[5:7] == (64, 64)
    assert list(call.args[9]) == [8, 0]


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    NAMES = ("item", "tolist", "cpu", "numpy", "nonzero", "tensor", "__bool__", "__float__", "__int__")

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.calls[function.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_step_waits_for_the_device_once(shards, lora_rank):
    waits = Waits()

    def listen(progress):
        if progress.phase == "Training" and progress.done in (1, 4):
            waits.__enter__() if progress.done == 1 else waits.__exit__(None, None, None)

    train_function(TrainSettings(shards=str(shards), max_steps=5, log_every=1, lora_rank=lora_rank), listen)
    assert waits.calls == {"tolist": 3}


@pytest.mark.parametrize("tied", [True, False])
def test_mfu_counts_what_torch_counts(h100, train, make_shards, other_model, tied):
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    data, source = (
        make_shards([tiny.program(0, 1)], spy=False, seq_length=256, validation_size=None),
        other_model(tie_word_embeddings=tied),
    )
    (line,) = train("--model", source, "--precision", "bf16", "--max-steps", 1, data=data).lines
    model, ids = (
        AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager"),
        torch.tensor([data.rows()[0]["input_ids"]]),
    )
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    # Dense attention also computes the half that a causal kernel skips.
    counts = counter.get_flop_counts()["Global"]
    expected = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2
    assert line["mfu"] * 989e12 / line["tokens_per_second"] * line["tokens"] == pytest.approx(
        expected, rel=0.02
    )
    assert 1e8 < line["peak_memory"] < 1e11


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA A10G", 0),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 0),
    ],
)
def test_only_a_known_card_has_a_peak(name, peak):
    assert (gpus.Card(name, (8, 0)).peak_flops or 0) == peak * 1e12


@pytest.fixture
def long_run(monkeypatch):
    monkeypatch.setattr(compile, "_SECONDS_TO_REPAY", 0.01)


@pytest.fixture
def graphs(monkeypatch):
    """Counts compilations of the layers. One after the probe is an error, where a run would go on eagerly."""
    monkeypatch.setattr(
        compile,
        "after_the_probe",
        lambda dynamic: torch.compiler.set_stance("default" if dynamic else "fail_on_recompile"),
    )
    torch._dynamo.utils.counters.clear()
    return lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("builds_kernels", [False, thorough(True)])
def test_a_long_run_takes_varlen_and_compiles_once_with_no_flag(
    h100, long_run, graphs, codetune, shards, monkeypatch, request, builds_kernels
):
    if not builds_kernels:
        request.getfixturevalue("traced_only")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    notes = codetune("train", "--shards", shards, "--global-batch", 16).ok().err
    assert "Attention: varlen. Not flash_attention_3: it is not installed." in notes
    assert execution("checkpoints")["fused_loss"]
    assert execution("checkpoints")["compiled_shape"] == [2, 64]
    assert set(h100.calls[-22:-2]) == {
        (torch.bfloat16, 128, -1)
    }  # The last two are the sample for the export.
    assert graphs() == 4  # The layer and the loss, each for training and for evaluation.
    assert not torch._dynamo.utils.counters["graph_break"]
    codetune(
        "train",
        "--shards",
        shards,
        "--precision",
        "fp32",
        "--global-batch",
        16,
        "--no-compile",
        "--out",
        "exact",
    ).ok()
    for name in ("loss", "eval_loss", "grad_norm"):
        assert Run("checkpoints").series(name) == pytest.approx(Run("exact").series(name), rel=0.02)


@pytest.mark.parametrize(
    ("kind", "changes", "flags"),
    [
        (
            "gemma2",
            {
                "head_dim": 8,
                "attn_logit_softcapping": None,
                "final_logit_softcapping": 2.0,
                "layer_types": ["full_attention"] * 2,
            },
            (),
        ),
        thorough("phi", {"tie_word_embeddings": False}, ("--lora-rank", 2, "--gradient-checkpointing")),
    ],
)
def test_filled_and_compiled_steps_equal_eager_ones(
    traced_only, exact, long_run, graphs, beside_dense, other_model, kind, changes, flags, monkeypatch
):
    monkeypatch.setattr("codetune.train.step.loss._chunk_rows", lambda *_: 48)
    beside_dense("--model", other_model(kind, initializer_range=0.2, **changes), "--max-steps", 12, *flags)
    assert execution()["attention"] == "varlen"
    assert execution()["compiled_shape"]
    assert graphs() == 4


def test_rows_far_from_full_compile_only_when_asked_and_are_not_filled(
    traced_only, exact, long_run, beside_dense, attempt_training, make_shards
):
    data = make_shards([tiny.program(number, 1) for number in range(12)], packing="none", seq_length=256)
    assert (
        "Not compiled: the rows are far from full" in attempt_training(*STEPS, data=data, out="auto").ok().err
    )
    assert "Compiled for any shape" in beside_dense("--compile", data=data)
    assert max(tokens for _, tokens, _ in exact.calls) <= 256


@pytest.mark.parametrize(
    ("flags", "reason"),
    [((), "the run is too short"), (("--no-compile",), "--no-compile")],
)
def test_a_flag_wins_over_the_automatic_choice(h100, attempt_training, request, flags, reason):
    if flags:
        request.getfixturevalue("long_run")
    assert f"Not compiled: {reason}" in attempt_training(*STEPS, *flags).ok().err


def test_a_value_in_a_file_counts_as_given(h100, long_run, attempt_training):
    Path("run.toml").write_text("compile = false")
    assert "Not compiled: --no-compile" in attempt_training(*STEPS, "--config", "run.toml").ok().err


@pytest.mark.parametrize("fault", ["fails", "wrong forward", "wrong backward"])
def test_a_compiler_that_fails_or_errs_leaves_an_eager_run(h100, long_run, beside_dense, monkeypatch, fault):
    def wrong(function, **options):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            if not torch.is_tensor(result) or is_eager:
                return result
            if fault == "fails":
                raise RuntimeError("Failed to find C compiler.")
            return result.flip(-1) if fault == "wrong forward" else 3 * result - 2 * result.detach()

        return call

    class Eagerly:
        def __enter__(self):
            is_eager.append(True)

        def __exit__(self, *_):
            is_eager.pop()

    is_eager = []
    monkeypatch.setattr(torch, "compile", wrong)
    monkeypatch.setattr(torch.compiler, "set_stance", lambda stance: Eagerly())
    monkeypatch.setattr(
        "codetune.train.step.loss._compiled_cross_entropy",
        lambda: sys.modules["codetune.train.step.loss"]._fusible_cross_entropy,
    )
    assert "Warning: The compiled model is passed over" in beside_dense()


def test_the_probe_recomputes_as_the_run_will_also_with_dropout(traced_only, attempt_training, monkeypatch):
    honest, saved = torch.autograd.grad, []

    def grad(*args, **kwargs):
        saved.append(0)
        return honest(*args, **kwargs)

    def pack(tensor):
        saved[-1] += tensor.numel() * (not isinstance(tensor, torch.nn.Parameter))
        return tensor

    saved.append(0)
    monkeypatch.setattr(torch.autograd, "grad", grad)
    flags = (
        "--lora-rank",
        2,
        "--lora-dropout",
        0.1,
        "--gradient-checkpointing",
        "--batch-size",
        4,
        "--max-steps",
        1,
    )
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        attempt_training(*flags, "--compile").ok()
        assert execution()["compiled_shape"]
    assert max(saved[-3:-1]) <= 1.5 * saved[-1]  # The two compiled trials, then the run's one batch.


@pytest.mark.parametrize("flags", [(), pytest.param(("--compile",), marks=pytest.mark.slow)])
def test_experts_compute_in_half_precision_and_keep_fp32_weights(
    traced_only, train, attempt_training, other_model, monkeypatch, flags
):
    from transformers.integrations import moe

    common = ("--model", other_model("mixtral", num_local_experts=4), *STEPS)
    exact, honest, dtypes = train(*common, out="exact"), moe._grouped_mm, set()
    if not flags:

        def watched(x, weight, offs):
            if torch.is_grad_enabled():  # The export is checked in fp32.
                dtypes.add(weight.dtype)
            return honest(x, weight, offs)

        monkeypatch.setattr(moe, "_grouped_mm", watched)
    attempt_training(*common, "--precision", "bf16", *flags).ok()
    assert execution()["compiled_shape"] if flags else dtypes == {torch.bfloat16}
    assert Run("run").series("grad_norm") == pytest.approx(exact.series("grad_norm"), rel=0.03)
    assert {weight.dtype for weight in Run("run").weights().values()} == {torch.float32}
