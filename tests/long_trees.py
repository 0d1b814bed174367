"""Conversations of many turns at real lengths, for traces. Each is a tree whose branches borrow long prefixes."""

import json
import shutil
from pathlib import Path

from megatron_ext.demonstration.tiny import chatml_tokenizer
from tests import tiny

TURNS = 50
TOKENS = 10_430
KEY_ROWS = 205_450  # the tokens, and each branch's prefix once more
_QWEN3_8B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "tie_word_embeddings": False,
}


def write_model(folder, source=None, **changes):
    """Writes a model with no weights: Qwen3-8B, or the one in the folder `source`. Its tokens are single bytes."""
    folder = Path(folder)
    if source:
        shutil.copytree(source, folder)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if source else _QWEN3_8B) | changes))
    tokenizer = chatml_tokenizer([], 259)
    tokenizer.chat_template = Path(tiny.REWRITING).read_text()
    tokenizer.save_pretrained(folder)
    return folder


def write_tree(path, turns=TURNS):
    """Writes one row. With the default turns it has `TOKENS` tokens and `KEY_ROWS` key rows."""
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": "q" * (109 if turn else 361)})
        messages.append({"role": "assistant", "content": "a" * 20, "reasoning_content": "r" * 19})
    return tiny.write_rows(Path(path), [{"messages": messages}])


def write_plain(path, turns=TURNS):
    """Writes one row with no branches, and with as many tokens and targets as `write_tree` gives."""
    answer = 55 * turns - 1
    question = 204 * turns + 211 - answer
    messages = [{"role": "user", "content": "q" * question}, {"role": "assistant", "content": "a" * answer}]
    return tiny.write_rows(Path(path), [{"messages": messages}])
