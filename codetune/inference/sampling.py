"""How to sample, and what comes of it. Needs no torch, so that `--help` is quick."""

from dataclasses import dataclass

from codetune.options import Options, option, refuse_unused


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    max_new_tokens: int = option(256, "Sampling", "Stop after this many tokens.", low=1)
    temperature: float = option(0.0, "Sampling", "0 always takes the likeliest token.", low=0, high=100)
    top_p: float = option(
        1.0, "Sampling", "Draw from the likeliest tokens up to this share.", low=1e-9, high=1
    )
    top_k: int = option(0, "Sampling", "Draw from this many of the likeliest tokens; 0 for all.", low=0)
    repetition_penalty: float = option(1.0, "Sampling", "Above 1, repeats grow rarer.", low=0.01, high=100)
    seed: int = option(0, "Sampling", "Decides the draws.", low=0, high=2**32 - 1)
    trust_remote_code: bool = option(False, "Model", "Run code from the repository that --model names.")

    def _check(self) -> None:
        if not self.temperature:
            refuse_unused(self, "top_p", "top_k", where="at --temperature 0")


@dataclass(frozen=True)
class Generation:
    text: str  # The code with its prompt, or a conversation's answer.
    raw: str  # The same, as the model read and wrote it.
    tokens: int  # That the model wrote.
    problem: str | None  # Why the text is incomplete, or None.
