"""Log-probs from plain Transformers, tokenized by Transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file


def load(folder, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return model.eval()


def answer_log_probs(model, tokenizer, prompt, answer):
    """Of a ChatML answer's content and end-of-turn token, which leaves out the final line break."""
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    ids = torch.tensor(tokenizer.apply_chat_template(prompt + answer)["input_ids"][:-1])
    log_probs = model(input_ids=ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
    return log_probs.gather(1, ids[start:, None])[:, 0]


def pair_sums(model, folder, data):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    sides = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    return torch.stack([answer_log_probs(model, tokenizer, *side).double().sum() for side in sides]).view(
        -1, 2
    )


def weights(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def update_error(found, expected, start):
    """The distance between two sets of weights, relative to how far training moved them."""

    def distance(a, b):
        return sum((a[name] - b.get(name, 0)).double().square().sum() for name in a).sqrt().item()

    assert found.keys() == expected.keys()
    return distance(found, expected) / distance(expected, start)
