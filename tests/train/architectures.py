"""Settings of tiny models whose configs differ between transformers 4 and 5."""


def rope(kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 123_456.0, **more}}


_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16, "head_dim": 8}
_YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_PLAIN = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "starcoder2",
    "gemma",
    "granite",
    "olmo2",
    "cohere",
    "smollm3",
)
ARCHITECTURES = {
    **{kind: (kind, rope()) for kind in _PLAIN},
    **{kind: (kind, rope(partial_rotary_factor=0.75)) for kind in ("gpt_neox", "phi", "stablelm")},
    "linear": ("llama", rope("linear", factor=4.0)),
    "yarn": ("qwen2", _YARN),
    "llama3": (
        "llama",
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    ),
    "longrope": (
        "phi3",
        rope("longrope", short_factor=[1.5] * 4, long_factor=[3.0] * 4, original_max_position_embeddings=64)
        | {"original_max_position_embeddings": 64},
    ),
    "gemma2": ("gemma2", rope() | _LAYERS),
    "gemma3": (
        "gemma3_text",
        _LAYERS
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 123_456.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            }
        },
    ),
    "mixtral": ("mixtral", rope() | {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", rope() | _EXPERTS | {"num_experts": 4}),
    "gpt2": ("gpt2", {}),
    "gpt_bigcode": ("gpt_bigcode", {"num_key_value_heads": 1}),
}
