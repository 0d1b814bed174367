"""Image DPO beside a plain Transformers loop over stacked pairs, where image tokens are most of the sequence.

    python benchmarks/image_dpo.py

The model is a small random Qwen2.5-VL. Times cover the reference pass and whole optimizer steps, and leave
out loading and saving. The peer scores its reference once, takes logits only for the answers, gets our
allocator setting and fused AdamW, and has its pixel values made beforehand; our times include decoding.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from harness import (
    DEVICE,
    HAS_BF16,
    ROWS_FACTOR,
    Figures,
    alternate,
    hand_back,
    peak_mb,
    print_table,
    process_mb,
    synchronize,
)
from PIL import Image

import megatron_ext
from megatron_ext.demonstration.tiny import chatml_tokenizer
from megatron_ext.util.allocator import keep_freed_memory

WORDS = ["a", "red", "door", "stands", "beside", "two", "small", "trees", "under", "grey", "evening", "sky"]
MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
BATCH, LR, BETA = 4, 1e-6, 0.1


def write_model(folder: Path) -> None:
    tokenizer = chatml_tokenizer([" ".join(WORDS)] * 4, 320)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>", *MARKERS]})
    names = "vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"
    text = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 16_384}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 2, "bos_token_id": None}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    vision = {"depth": 8, "hidden_size": 256, "intermediate_size": 688, "num_heads": 4}
    config = hf.Qwen2_5_VLConfig(
        text_config=text | {"rope_parameters": rope, "eos_token_id": tokenizer.eos_token_id},
        vision_config=vision | {"out_hidden_size": 512, "fullatt_block_indexes": [7]},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(MARKERS), strict=True)),
    )
    torch.manual_seed(0)
    for part in (hf.Qwen2_5_VLForConditionalGeneration(config), tokenizer, hf.Qwen2VLImageProcessorPil()):
        part.save_pretrained(folder)


def write_rows(folder: Path, count: int, side: int) -> None:
    random, lines = np.random.default_rng(0), []
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (16, 16, 3), dtype=np.uint8))
        coarse.resize((side, side)).save(folder / f"{number}.jpg")
        prompt, chosen, rejected = (" ".join(random.choice(WORDS, random.integers(8, 24))) for _ in range(3))
        lines.append({"prompt": prompt, "chosen": chosen, "rejected": rejected, "images": [f"{number}.jpg"]})
    (folder / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def ours(folder: Path, tower: str, dtype: str) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MEGATRON_EXT_CACHE"] = scratch  # so that the reference is always scored
        output = megatron_ext.train(
            task="dpo",
            model=folder / "model",
            data=folder / "rows.jsonl",
            output=Path(scratch, "run"),
            tower=tower,
            global_batch_size=BATCH,
            micro_batch_size=1,
            lr=LR,
            lr_schedule="constant",
            shuffle=False,
            dtype=dtype,
            save_every=0,
            nproc=1,
        )
        steps = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return {
        "reference": steps[0]["reference_seconds"],
        "steps": sum(step["seconds"] for step in steps),
        "memory": steps[-1]["peak_memory_mb"] + (process_mb("RssAnon") if DEVICE.type == "cpu" else 0.0),
        "loss": steps[-1]["loss"],
    }


def _stacked(row: dict[str, Any], folder: Path, tokenizer: Any) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's keywords for chosen over rejected, and the answers' labels. Right padding needs no mask."""
    pixels = hf.Qwen2VLImageProcessorPil()([Image.open(folder / row["images"][0])] * 2, return_tensors="pt")
    image = MARKERS[0] + MARKERS[1] * (int(pixels["image_grid_thw"][0].prod()) // 4) + MARKERS[2]
    turns = [{"role": "user", "content": image + row["prompt"]}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    answers = [torch.tensor(tokenizer.encode(row[side] + "<|im_end|>")) for side in ("chosen", "rejected")]
    labels = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=-100)
    ids = torch.cat([torch.tensor([prompt, prompt]), labels[:, :-1].clamp(min=0)], 1)
    types = (ids == tokenizer.convert_tokens_to_ids(MARKERS[1])).long()
    return {"input_ids": ids, "mm_token_type_ids": types, **pixels}, labels


def plain(folder: Path, tower: str, dtype: str) -> Figures:
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "model")
    model = hf.AutoModelForImageTextToText.from_pretrained(folder / "model", attn_implementation="sdpa").to(
        DEVICE
    )
    model.model.visual.requires_grad_(tower == "full").merger.requires_grad_()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adamw = torch.optim.AdamW(trained, lr=LR, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    def gap(inputs: dict[str, Any], labels: torch.Tensor) -> torch.Tensor:
        inputs, labels = {name: value.to(DEVICE) for name, value in inputs.items()}, labels.to(DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == "bf16"):
            logits = model(**inputs, use_cache=False, logits_to_keep=labels.shape[1]).logits
        losses = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none").view(2, -1)
        return losses[1].sum() - losses[0].sum()

    pairs = [_stacked(json.loads(line), folder, tokenizer) for line in (folder / "rows.jsonl").open()]
    # A loader would not hold these.
    held = sum(inputs["pixel_values"].nbytes for inputs, _ in pairs[BATCH:]) / 2**20
    began = time.perf_counter()
    with torch.no_grad():
        reference = [gap(*pair).item() for pair in pairs]
    scored = time.perf_counter()
    for start in range(0, len(pairs), BATCH):
        total = torch.zeros((), device=DEVICE)
        for pair, baseline in zip(pairs[start : start + BATCH], reference[start:], strict=False):
            loss = -F.logsigmoid(BETA * (gap(*pair) - baseline)) / BATCH
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        adamw.step()
        adamw.zero_grad()
    synchronize()
    times = {"reference": scored - began, "steps": time.perf_counter() - scored}
    return times | {"memory": peak_mb() - held * (DEVICE.type == "cpu"), "loss": total.item()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tower", choices=["frozen", "full"], default="frozen")
    parser.add_argument(
        "--side", type=int, default=560, help="of each image, in pixels; 560 makes 400 tokens"
    )
    parser.add_argument("--rows", type=int, default=2 * BATCH * ROWS_FACTOR)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="bf16" if HAS_BF16 else "fp32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given, contenders = parser.parse_args(), {"ours": ours, "plain": plain}
    if given.contender:
        keep_freed_memory()
        hand_back(contenders[given.contender](given.folder, given.tower, given.dtype))
        return
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model"))
        write_rows(Path(folder), given.rows, given.side)
        results = alternate(__file__, list(contenders), given.repeats, [*sys.argv[1:], "--folder", folder])
    rows = {name: [f["seconds"], f["steps"], f["memory"]] for name, f in results.items()}
    ratios = [theirs / own for own, theirs in zip(*rows.values(), strict=True)]
    table = [[name, *row, f"{results[name]['loss']:.5f}"] for name, row in rows.items()]
    print_table(
        ["Contender", "Seconds", "Without reference", "Peak MB", "Last loss"],
        [*table, ["ratio", *ratios, ""]],
    )


if __name__ == "__main__":
    main()
