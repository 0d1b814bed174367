"""Small random models with the proportions of real ones, and SmolLM2's tokenizer."""

from pathlib import Path
from typing import Any

import torch
import transformers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Qwen3-30B-A3B at a quarter of its widths, with its 128 experts, of which a token takes 8.
MIXTURE = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 8,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 192,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.0,  # or TRL would add the balance loss, which we leave out
}
# Qwen2.5-7B's ratio of MLP to hidden size, small enough for a CPU to attend over 32k tokens.
DENSE = {
    "model_type": "qwen2",
    "num_hidden_layers": 6,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 1344,
}
# Qwen3.5-0.8B at half its widths and depth. As there, the tied head is a third of a token's matmuls.
HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 12,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}


def write_model(settings: dict[str, Any], folder: Path) -> Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokens = {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "max_position_embeddings": 32768,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings, **tokens)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
