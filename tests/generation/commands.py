"""Models, data and rewards for the tests of `generate` and `chat`."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import torch
import transformers

from megatron_ext.options.base import flags
from megatron_ext.training.answerer import generate_rank
from tests import ranks, tiny

END = "<|im_end|>"
planted_rank = partial(ranks._entry, generate_rank)


@torch.no_grad()
def write_speaker(folder, texts, **overrides):
    """A random model that draws only the tokens of `texts`: a fixed first channel turns the head from the others."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.write_model(folder, num_hidden_layers=2, **overrides)
    )
    allowed = sorted({token for text in texts for token in tiny.tokenizer()(text)["input_ids"]})
    model.model.embed_tokens.weight[:, 0] = 0.25
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.down_proj.weight[0] = 0
    model.lm_head.weight[:, 0] = -1000.0
    model.lm_head.weight[allowed, 0] = 0
    model.save_pretrained(folder)
    return folder


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_answers(found, expected):
    """Check two files' lines. Log-probs are rounded differently in other batches."""
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours | {"answers": None} == theirs | {"answers": None}
        for answer, other in zip(ours["answers"], theirs["answers"], strict=True):
            assert answer | {"log_probs": None} == other | {"log_probs": None}
            torch.testing.assert_close(answer["log_probs"], other["log_probs"], atol=1e-4, rtol=0)


@torch.no_grad()
def greedy(model, prompt_ids, most, stops):
    """Return Transformers' greedy tokens."""
    inputs = torch.tensor([prompt_ids])
    settings = {"max_new_tokens": most, "do_sample": False, "eos_token_id": stops, "pad_token_id": 0}
    return model.generate(inputs, attention_mask=torch.ones_like(inputs), **settings)[
        0, len(prompt_ids) :
    ].tolist()


def prompt_ids(turns, **arguments):
    rendered = tiny.tokenizer().apply_chat_template(
        turns, add_generation_prompt=True, return_dict=True, **arguments
    )
    return rendered["input_ids"]


@contextmanager
def started(command, options, before=(), **streams):
    """Yield a command's process, in a new session as a shell starts it, and leave none of its ranks behind."""
    words = [sys.executable, *before, "-m", "megatron_ext", command, *flags(options)]
    with subprocess.Popen(words, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
