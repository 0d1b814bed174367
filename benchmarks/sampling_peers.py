"""Sample with Transformers, by `generate` or by its continuous batching, and time that alone."""

import time
from typing import Any

import torch
import transformers
from harness import DEVICE, Figures, peak_mb, synchronize


def _load(name: str, questions: list[str], dtype: str) -> tuple[Any, Any, list[list[int]]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    precision = torch.bfloat16 if dtype == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=precision).to(DEVICE).eval()
    turns = [[{"role": "user", "content": question}] for question in questions]
    return model, tokenizer, tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def _settings(tokenizer: Any, answers: int, new_tokens: int) -> transformers.GenerationConfig:
    return transformers.GenerationConfig(
        do_sample=True,
        temperature=1.0,
        top_k=0,
        max_new_tokens=new_tokens,
        num_return_sequences=answers,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )


def static_batches(
    name: str, questions: list[str], answers: int, new_tokens: int, dtype: str, sequences: int
) -> Figures:
    """Time `generate` on batches of this many sequences. Prompts are sorted by length, so that little is padded."""
    model, tokenizer, prompts = _load(name, questions, dtype)
    settings = _settings(tokenizer, answers, new_tokens)
    prompts.sort(key=len)
    size = sequences // answers
    tokens = 0
    torch.manual_seed(0)
    began = time.perf_counter()
    for start in range(0, len(prompts), size):
        batch = tokenizer.pad({"input_ids": prompts[start : start + size]}, return_tensors="pt").to(DEVICE)
        drawn = model.generate(**batch, generation_config=settings)[:, batch["input_ids"].shape[1] :]
        is_end = drawn == tokenizer.eos_token_id
        tokens += int(
            (is_end.cumsum(1) - is_end.long() == 0).sum()
        )  # up to the first end token, and that one
    synchronize()
    return {"seconds": time.perf_counter() - began, "tokens": tokens, "memory": peak_mb()}


def continuous_batching(
    name: str, questions: list[str], answers: int, new_tokens: int, dtype: str, **batching: int
) -> Figures:
    """Time `generate_batch`, with a cache that holds every sequence, and pages that answers may share."""
    model, tokenizer, prompts = _load(name, questions, dtype)
    tokens = answers * sum(len(prompt) + new_tokens + batching["page_size"] for prompt in prompts)
    config = transformers.ContinuousBatchingConfig(num_blocks=2 * tokens // batching["page_size"], **batching)
    torch.manual_seed(0)
    began = time.perf_counter()
    outputs = model.generate_batch(prompts, _settings(tokenizer, answers, new_tokens), config, warmup=False)
    synchronize()
    seconds = time.perf_counter() - began
    lengths = [len(output.generated_tokens) for output in outputs.values()]
    assert len(lengths) == answers * len(prompts) and all(lengths)
    return {"seconds": seconds, "tokens": sum(lengths), "memory": peak_mb()}
