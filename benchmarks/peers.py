"""TRL's trainers and a plain Transformers loop, on the same rows and with the same optimizer settings as ours."""

import statistics
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from harness import DEVICE, Figures, peak_mb, synchronize

ADAMW = {"lr": 1e-6, "betas": (0.9, 0.95), "weight_decay": 0.0}
LORA_RANK = 16


@dataclass(frozen=True)
class Tuning:
    """What makes TRL fastest on a GPU. With it, trained weights are in bf16 too."""

    attention: str
    liger: bool
    padding_free: bool

    @property
    def settings(self) -> dict[str, Any]:
        return {"use_liger_kernel": self.liger, "padding_free": self.padding_free, "num_train_epochs": 2}


class _StepTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def figures(self) -> Figures:
        """A warm step is one of the second epoch, if there is one: grouping by length makes steps unequal."""
        warm = statistics.mean(self.times[len(self.times) // 2 :])
        return {"steps": sum(self.times), "warm step": warm, "memory": peak_mb()}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        synchronize()
        self.times.append(time.perf_counter() - self.began)


def _load(model: str, narrow: bool = False, tuning: Tuning | None = None, experts: str | None = None) -> Any:
    """Trained weights stay in fp32 under autocast, as our masters do. A frozen base can be stored `narrow`."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        model,
        dtype=torch.bfloat16 if narrow or tuning else torch.float32,
        attn_implementation=tuning.attention if tuning else "sdpa",
        experts_implementation=experts,
    )


def _adapter(lora: bool) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear") if lora else None


def _train(trainer: Any, tuning: Tuning | None) -> None:
    if tuning:  # PEFT widens adapters to fp32, and autocast would narrow them again in every pass
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.bfloat16()
    trainer.train()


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
    tuning: Tuning | None = None,
    experts: str | None = None,
    narrow: bool = False,
) -> Figures:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    figures, timer = {}, _StepTimer()
    tuned = tuning.settings | {"precompute_ref_batch_size": 2 * micro_batch} if tuning else {}

    class Timed(DPOTrainer):
        def _precompute_ref_logps(self, *arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            dataset = super()._precompute_ref_logps(*arguments, **keywords)
            figures["reference"] = time.perf_counter() - began
            return dataset

    with tempfile.TemporaryDirectory() as folder:
        trainer = Timed(
            model=_load(model, narrow=(narrow or lora) and dtype == "bf16", tuning=tuning, experts=experts),
            args=DPOConfig(
                precompute_ref_log_probs=True,
                **_settings(folder, batch, micro_batch, dtype, recompute) | tuned,
            ),
            train_dataset=Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(model),
            peft_config=_adapter(lora),
            callbacks=[timer],
        )
        _train(trainer, tuning)
    return figures | timer.figures()


def trl_sft(
    model: str,
    rows: list[Any],
    batch: int,
    dtype: str,
    micro_batch: int = 1,
    lora: bool = False,
    tuning: Tuning | None = None,
) -> Figures:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    timer = _StepTimer()
    split = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    settings = tuning.settings if tuning else {}
    if micro_batch > 1 and not settings.get("padding_free"):
        settings["train_sampling_strategy"] = "group_by_length"
    with tempfile.TemporaryDirectory() as folder:
        trainer = SFTTrainer(
            model=_load(model, tuning=tuning),
            args=SFTConfig(**_settings(folder, batch, micro_batch, dtype, False) | settings),
            train_dataset=Dataset.from_list(split),
            processing_class=transformers.AutoTokenizer.from_pretrained(model),
            peft_config=_adapter(lora),
            callbacks=[timer],
        )
        _train(trainer, tuning)
    return {"reference": 0.0} | timer.figures()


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
