"""For each folder and prompt on stdin: its ids, and the next token's log-probabilities."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def predict(folder, prompt, tokens=0):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if isinstance(prompt, list):
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        ids = tokenizer.encode(prompt)
    with torch.no_grad():
        scores = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    written = (
        model.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False)[0] if tokens else ids
    )
    text = tokenizer.decode(written[len(ids) :], skip_special_tokens=True)
    return {"ids": ids, "logprobs": scores.topk(5).values.tolist(), "text": text}


if __name__ == "__main__":
    print(json.dumps([predict(*arguments) for arguments in json.load(sys.stdin)]))
