"""Tiny random models and model-written data with very unequal lengths."""

import json
import random
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
import transformers

from megatron_ext.demonstration.tiny import chatml_tokenizer

WORDS = ["the", "river", "stone", "lamp", "north", "seven", "quiet", "basket", "copper", "window", "garden"]
VOCABULARY = 317  # a prime, and more than the tokenizer has

EXPERTS = {"num_hidden_layers": 3, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}

WINDOW = 16
# Key and value heads differ in number and in size, and a quarter of each attention head turns.
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 8,
    "linear_value_head_dim": 8,
}
SHARED = {"shared_expert_intermediate_size": 48}

FAMILIES = {
    "qwen3.5": (transformers.Qwen3_5TextConfig, HYBRID),
    "qwen3.5-moe": (transformers.Qwen3_5MoeTextConfig, EXPERTS | SHARED | HYBRID),
    "qwen3-next": (transformers.Qwen3NextConfig, EXPERTS | SHARED | HYBRID | {"mlp_only_layers": [1]}),
    "mistral": (transformers.MistralConfig, {"num_hidden_layers": 3, "sliding_window": WINDOW}),
    "qwen3-moe-window": (
        transformers.Qwen3MoeConfig,
        EXPERTS | {"use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "qwen2-window": (
        transformers.Qwen2Config,
        {
            "num_hidden_layers": 3,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "max_window_layers": 1,
        },
    ),
    # Tied, as published. The attention scale is not that of the head size, and each kind of layer has its RoPE.
    "gemma3": (
        transformers.Gemma3TextConfig,
        {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "head_dim": 24,
            "query_pre_attn_scalar": 40,
            "sliding_window": WINDOW,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
            },
        },
    ),
    "qwen2": (transformers.Qwen2Config, {}),
    "qwen2-tied": (transformers.Qwen2Config, {"tie_word_embeddings": True}),
    "qwen2-yarn": (
        transformers.Qwen2Config,
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 100.0,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
    ),
    "qwen3": (transformers.Qwen3Config, {"head_dim": 24}),
    # Layer 1 is dense, and the chosen probabilities are not renormalised.
    "qwen2-moe": (
        transformers.Qwen2MoeConfig,
        {**EXPERTS, "shared_expert_intermediate_size": 48, "mlp_only_layers": [1]},
    ),
    "qwen3-moe": (transformers.Qwen3MoeConfig, {**EXPERTS, "head_dim": 24, "norm_topk_prob": True}),
    "mixtral": (
        transformers.MixtralConfig,
        {"num_hidden_layers": 3, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 40},
    ),
    "28 heads": (
        transformers.Qwen2Config,
        {"num_hidden_layers": 2, "hidden_size": 224, "num_attention_heads": 28, "num_key_value_heads": 4},
    ),
    "9 heads": (
        transformers.Qwen3Config,
        {"num_hidden_layers": 2, "head_dim": 8, "num_attention_heads": 9, "num_key_value_heads": 3},
    ),
    "llama3": (
        transformers.LlamaConfig,
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            }
        },
    ),
}


REWRITING = str(Path(__file__).with_name("rewriting.jinja"))


@cache
def tokenizer():
    return chatml_tokenizer([" ".join(WORDS)] * 4, 310)


@torch.no_grad()
def randomise(model):
    """Zero biases, unit norms and near-uniform attention would hide mapping mistakes."""
    for name, parameter in model.named_parameters():
        is_experts = ".experts." in name
        if name.endswith("A_log"):  # the stock decay forgets within a token or two, which hides a lost state
            parameter.uniform_(-5.0, -2.0)
        elif parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
        else:
            parameter.normal_(std=(parameter.shape[2] if is_experts else parameter[0].numel()) ** -0.5)


def write_model(folder, family="qwen2", seed=0, **overrides):
    config_class, settings = FAMILIES[family]
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 88,
        "num_hidden_layers": 5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer().eos_token_id,
        # As in SmolLM2-Instruct, a token that the data is full of.
        "pad_token_id": tokenizer().convert_tokens_to_ids("<|im_end|>") if family == "qwen3" else None,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        config_class(**deepcopy(sizes | settings | overrides))
    )
    randomise(model)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def write_with_idle_experts(folder):
    """Every token has a large first channel, which turns each router away from the second half of its experts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(write_model(folder, "qwen3-moe"))
    model.model.embed_tokens.weight[:, 0] = 6.0
    for layer in model.model.layers:
        layer.mlp.gate.weight[4:, 0] = -8.0
    model.save_pretrained(folder)
    return folder


def rows(task, count, seed=0, words=(1, 1, 2, 5, 9, 23)):
    draw = random.Random(seed)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.choice(words)))

    def turn(role):
        return {"role": role, "content": text()}

    for _ in range(count):
        prompt = [turn(role) for role in ["user", "assistant"] * draw.choice([0, 0, 1])] + [turn("user")]
        if task == "pretrain":
            yield {"text": text() + " " + text()}
        elif task == "kto":
            yield {"prompt": prompt, "completion": [turn("assistant")], "label": draw.random() < 0.6}
        elif task in ("sft", "distill"):
            yield {"messages": [*prompt, turn("assistant")]}
        else:
            rejected = {"role": "assistant", "content": "no " + text()}
            yield {"prompt": prompt, "chosen": [turn("assistant")], "rejected": [rejected]}


def reasoning_rows(count, turns=(3, 6), seed=0, image=None):
    """Conversations whose every answer has reasoning. In some rounds a tool is called, which may return `image`."""
    draw = random.Random(seed)

    def text(least, most):
        return " ".join(draw.choices(WORDS, k=draw.randint(least, most)))

    def answer(**more):
        return {"role": "assistant", "content": text(1, 4), "reasoning_content": text(1, 6)} | more

    for _ in range(count):
        messages = []
        for _ in range(draw.randint(*turns)):
            messages.append({"role": "user", "content": text(3, 9)})
            if draw.random() < 0.3:
                call = {"type": "function", "function": {"name": "look", "arguments": {}}}
                result = [{"type": "image", "path": str(image)}] if image else text(1, 3)
                messages += [answer(tool_calls=[call]), {"role": "tool", "content": result}]
            messages.append(answer())
        yield {"messages": messages}


def as_pair(row):
    """Its sides part at the second answer, and the rejected one has other words from there on."""
    messages = row["messages"]
    edge = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"][1]
    rejected = [turn | {"content": "no " + turn["content"]} for turn in messages[edge:]]
    return {"prompt": messages[:edge], "chosen": messages[edge:], "rejected": rejected}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_data(path, task, count=19, seed=0, **lengths):
    return write_rows(path, rows(task, count, seed, **lengths))
