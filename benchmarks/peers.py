"""TRL's trainers and a plain Transformers loop, on the same rows and with the same optimizer settings as ours."""

import tempfile
import time
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from harness import DEVICE, Figures, peak_mb, synchronize

ADAMW = {"lr": 1e-6, "betas": (0.9, 0.95), "weight_decay": 0.0}
LORA_RANK = 16


class _StepTimer(transformers.TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        synchronize()
        self.seconds += time.perf_counter() - self.began


def _load(model: str, narrow: bool = False) -> Any:
    """Trained weights stay in fp32 under autocast, as our masters do. A frozen base can be stored `narrow`."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.bfloat16 if narrow else torch.float32, attn_implementation="sdpa"
    )


def _settings(folder: str, batch: int, micro_batch: int, dtype: str, recompute: bool) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "num_train_epochs": 1,
        "learning_rate": ADAMW["lr"],
        "adam_beta2": 0.95,
        "optim": "adamw_torch_fused",
        "bf16": dtype == "bf16",
        "use_cpu": DEVICE.type == "cpu",
        "gradient_checkpointing": recompute,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "max_length": None,
    }


def trl_dpo(
    model: str,
    rows: list[Any],
    batch: int,
    dtype: str,
    micro_batch: int = 1,
    lora: bool = False,
    recompute: bool = False,
) -> Figures:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    figures, timer = {}, _StepTimer()

    class Timed(DPOTrainer):
        def _precompute_ref_logps(self, *arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            dataset = super()._precompute_ref_logps(*arguments, **keywords)
            figures["reference"] = time.perf_counter() - began
            return dataset

    with tempfile.TemporaryDirectory() as folder:
        Timed(
            model=_load(model, narrow=lora and dtype == "bf16"),
            args=DPOConfig(
                precompute_ref_log_probs=True, **_settings(folder, batch, micro_batch, dtype, recompute)
            ),
            train_dataset=Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(model),
            peft_config=LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
            if lora
            else None,
            callbacks=[timer],
        ).train()
    return figures | {"steps": timer.seconds, "memory": peak_mb()}


def trl_sft(model: str, rows: list[Any], batch: int, dtype: str, micro_batch: int = 1) -> Figures:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    timer = _StepTimer()
    split = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    grouping = {"train_sampling_strategy": "group_by_length"} if micro_batch > 1 else {}
    with tempfile.TemporaryDirectory() as folder:
        SFTTrainer(
            model=_load(model),
            args=SFTConfig(**grouping, **_settings(folder, batch, micro_batch, dtype, False)),
            train_dataset=Dataset.from_list(split),
            processing_class=transformers.AutoTokenizer.from_pretrained(model),
            callbacks=[timer],
        ).train()
    return {"reference": 0.0, "steps": timer.seconds, "memory": peak_mb()}


def plain_dpo(model: str, rows: list[Any], batch: int, dtype: str) -> Figures:
    """One stacked pair at a time. Padding is on the right, so the fast causal kernel needs no mask."""
    tokenizer, network = transformers.AutoTokenizer.from_pretrained(model), _load(model).to(DEVICE)
    adamw = torch.optim.AdamW(network.parameters(), fused=True, **ADAMW)

    def encode(row: Any) -> tuple[torch.Tensor, torch.Tensor]:
        prompt = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        sides = [
            torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"])
            for side in ("chosen", "rejected")
        ]
        labels = torch.nn.utils.rnn.pad_sequence(sides, batch_first=True, padding_value=-100).to(DEVICE)
        ids = labels.clamp(min=0)
        labels[:, :prompt] = -100
        return ids[:, :-1], labels[:, 1:]

    def gap(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == "bf16"):
            logits = network(ids, use_cache=False).logits
        sums = (
            -F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
            .view(2, -1)
            .sum(1)
        )
        return sums[0] - sums[1]

    pairs, began = [encode(row) for row in rows], time.perf_counter()
    with torch.no_grad():
        reference = [gap(*pair).item() for pair in pairs]
    scored = time.perf_counter()
    for start in range(0, len(pairs), batch):
        for pair, baseline in zip(pairs[start : start + batch], reference[start:], strict=False):
            (-F.logsigmoid(0.1 * (gap(*pair) - baseline)) / batch).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
    synchronize()
    return {"reference": scored - began, "steps": time.perf_counter() - scored, "memory": peak_mb()}
