"""Asks as each editor's source does, reads the fields that it reads, and returns what it would insert."""

import httpx2

_SAMPLING = {
    "top_k": 40,
    "top_p": 0.99,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
}
_TIMINGS = [f"{phase}_{figure}" for phase in ("prompt", "predicted") for figure in ("n", "ms", "per_second")]
_ZEDS_STOPS = ["<|endoftext|>", "<|file_separator|>", "<|fim_pad|>", "<fim_prefix>", "<PRE>", "[SUFFIX]"]


def _post(url, body):
    return httpx2.post(url, json=body, timeout=300, trust_env=False).raise_for_status().json()


def infill_body(prefix, suffix, chunks=()):
    above, line_break, line = prefix.rpartition("\n")
    return _SAMPLING | {
        "input_prefix": above + line_break,
        "prompt": line,
        "input_suffix": suffix,
        "input_extra": list(chunks),
        "n_predict": 128,
        "n_indent": len(line) - len(line.lstrip()),
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 1000,
    }


def llama_vim(url, prefix, suffix):
    fields = ["content", "truncated", "tokens_cached", *(f"timings/{name}" for name in _TIMINGS)]
    reply = _post(f"{url}/infill", infill_body(prefix, suffix) | {"response_fields": fields})
    assert list(reply) == fields
    return reply["content"].rstrip("\n")


def llama_vscode(url, prefix, suffix):
    reply = _post(f"{url}/infill", infill_body(prefix, suffix))
    assert 0 < reply["tokens_cached"] <= reply["generation_settings"]["n_ctx"]
    assert all(reply["timings"][name] > 0 for name in _TIMINGS)
    return reply["content"].rstrip("\n")


def _with_template(template):
    def ask(url, prefix, suffix):
        body = {
            "model": "tuned",
            "prompt": template.format(prefix, suffix),
            "max_tokens": 64,
            "stop": _ZEDS_STOPS,
        }
        reply = _post(f"{url}/v1/completions", body)
        assert {"id", "object", "created", "model", "usage"} <= reply.keys()
        return reply["choices"][0]["text"]

    return ask


EDITORS = {
    "llama.vim": llama_vim,
    "llama.vscode": llama_vscode,
    "Zed, qwen": _with_template("<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>"),
    "Zed, glm": _with_template("<|code_prefix|>{}<|code_suffix|>{}<|code_middle|>"),
    "Zed, code_llama": _with_template("<PRE> {} <SUF>{} <MID>"),
    "Zed, codestral": _with_template("[SUFFIX]{1}[PREFIX]{0}"),
}
