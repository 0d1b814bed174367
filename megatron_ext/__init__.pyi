"""The public API with every keyword, for editors and type checkers. `make docs` writes this file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from megatron_ext.commands.assemble import Assembly
from megatron_ext.commands.convert import Conversion
from megatron_ext.commands.plan import Plan
from megatron_ext.commands.verify import Verdict
from megatron_ext.training.callbacks.base import Callback, Run
from megatron_ext.util.errors import InputError, RunError
from megatron_ext.verification.checkup import Checkup

__version__: str
__all__ = [
    "Callback",
    "InputError",
    "Run",
    "RunError",
    "assemble",
    "chat",
    "check",
    "convert",
    "demo",
    "evaluate",
    "generate",
    "inspect",
    "plan",
    "preprocess",
    "report",
    "train",
    "verify",
]

class _MediaOptions(TypedDict, total=False):
    max_pixels: int | None
    min_pixels: int | None
    video_max_pixels: int | None
    video_min_pixels: int | None
    video_total_pixels: int | None
    video_fps: float
    min_frames: int | None
    max_frames: int | None
    max_audio_seconds: float | None
    audio_in_video: bool

class _GroundingOptions(TypedDict, total=False):
    box_frame: str | Path | None
    box_image: Literal["first", "latest"] | None
    box_keys: str | Path | Sequence[str | Path] | None
    box_orientation: Literal["upright", "stored"] | None
    box_markup: Literal["tokens", "list"] | None
    box_unit: Literal["pixels", "thousandths"] | None
    literal_tags: str | Path | Sequence[str | Path] | None

class _EncodingOptions(_MediaOptions, _GroundingOptions, total=False):
    max_length: int | None
    overlong: Literal["cut", "drop", "error"]
    chat_template: str | Path | None
    chat_template_kwargs: str | Path | Sequence[str | Path] | None
    system: str | Path | None
    add_tokens: str | Path | Sequence[str | Path] | None
    dataset_info: str | Path | None
    max_samples: int | None
    media_folder: str | Path | None
    sep_token: str | Path | None
    train_header: bool
    mask_empty_think: bool
    train_turns: Literal["all", "last", "last_round", "rendered"]
    train_on_prompt: bool
    loss_scale: str
    alpaca_join: str | None
    columns: str | Path | Sequence[str | Path] | None
    ignore_keys: str | Path | Sequence[str | Path] | None
    model_name: str | Path | Sequence[str | Path] | None
    model_author: str | Path | Sequence[str | Path] | None
    skip_invalid: bool
    shard_layout: Literal["sep", "concat", "marked", "text"] | None
    workers: int | None

class _DataOptions(_EncodingOptions, total=False):
    data: str | Path | Iterable[Mapping[str, Any]] | Sequence[str | Path | Iterable[Mapping[str, Any]]]
    data_weights: float | Sequence[float] | None
    eval_data: (
        str | Path | Iterable[Mapping[str, Any]] | Sequence[str | Path | Iterable[Mapping[str, Any]]] | None
    )
    eval_split: float | None

class _SavingOptions(TypedDict, total=False):
    eval_every: int | None
    best_by: str | Path
    keep_best: bool
    early_stop: int | None
    save_every: int | Literal["epoch"]
    keep_checkpoints: int | Literal["all"]
    save_weights_only: bool
    resume: bool
    resume_from: str | Path | None
    allow_changed_data: bool
    overwrite: bool

class _RateOptions(TypedDict, total=False):
    lr: float | None
    tower_lr: float | None
    projector_lr: float | None
    lora_plus: float | None
    lr_schedule: Literal["constant", "cosine", "linear", "wsd"]
    min_lr: float
    warmup_steps: int
    warmup_ratio: float | None
    warmup_from_zero: bool
    decay_steps: int | None
    decay_ratio: float | None
    decay_end: int | None

class _OptimizerOptions(_RateOptions, total=False):
    optimizer: Literal["torch", "apex"]
    offload_optimizer: bool
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_eps: float
    balance_loss: float
    clip_grad: float

class _BatchOptions(TypedDict, total=False):
    steps: int | None
    epochs: float | None
    global_batch_size: int
    global_batch_tokens: int | None
    gradient_accumulation: int | None
    drop_last: bool
    seed: int
    shuffle: bool

class _PrecisionOptions(TypedDict, total=False):
    dtype: Literal["fp32", "bf16", "fp16"] | None
    transformer_engine: bool
    fp8: bool

class _LossOptions(TypedDict, total=False):
    loss: (
        Literal[
            "sigmoid",
            "sigmoid_norm",
            "hinge",
            "ipo",
            "robust",
            "exo_pair",
            "discopop",
            "udpo",
            "apo_zero",
            "apo_down",
            "bco_pair",
            "nca_pair",
            "sppo_hard",
            "simpo",
            "orpo",
            "sft",
            "dft",
        ]
        | str
        | Callable[..., object]
        | Callback
    )
    beta: float | None
    label_smoothing: float
    simpo_margin: float
    discopop_tau: float
    sft_weight: float
    reference_model: str | Path | None
    desirable_weight: float
    undesirable_weight: float
    reward_margin: float
    center_rewards: float
    teacher: str | Path | None
    loss_average: Literal["token", "sample"]

class _RewardOptions(TypedDict, total=False):
    reward: (
        str
        | str
        | Callable[..., object]
        | Callback
        | Sequence[str | str | Callable[..., object] | Callback]
        | None
    )
    reward_weights: float | Sequence[float] | None
    reward_timeout: float

class _SamplingOptions(TypedDict, total=False):
    answers: int
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    max_sequences: int
    cache_tokens: int | None

class _AnsweringOptions(_RewardOptions, _SamplingOptions, total=False):
    sample_prompts: str | Path | Mapping[str, Any] | Sequence[str | Path | Mapping[str, Any]] | None

class _LayoutOptions(TypedDict, total=False):
    nproc: int | None
    tp: int
    pp: int
    cp: int
    ep: int
    virtual_stages: int
    pipeline_cuts: str | Path | Sequence[str | Path] | None
    sequence_parallel: bool
    scoring_layout: str | Path | Sequence[str | Path] | None
    distributed_optimizer: bool
    overlap_grad_reduce: Literal["auto", "on", "off"]
    recompute: bool
    recompute_layers: int | None
    selective_recompute: Literal["auto", "on", "off"]
    micro_batch_size: int | None
    micro_batch_tokens: int | None
    batch_form: Literal["packed", "stacked"]
    kernels: Literal["auto", "torch"]
    threads: int | None

class _LoraOptions(TypedDict, total=False):
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: str | Path | Sequence[str | Path] | None
    lora_init: Literal["default", "pissa"]
    rslora: bool
    lora_also_train: Literal["embed_tokens", "lm_head"] | Sequence[Literal["embed_tokens", "lm_head"]] | None
    adapter: str | Path | None
    merge_lora: bool

class _WeightOptions(TypedDict, total=False):
    quantize: Literal["nf4", "int8", "none"] | None
    double_quantize: bool
    from_scratch: bool
    rope_scaling: str | Mapping[str, Any] | None

class _ComponentOptions(TypedDict, total=False):
    tower: Literal["frozen", "full", "lora"] | None
    projector: Literal["frozen", "full", "lora"] | None
    decoder: Literal["frozen", "full", "lora"] | None

class _TuningOptions(_LoraOptions, _WeightOptions, _ComponentOptions, total=False): ...

class _ConventionOptions(TypedDict, total=False):
    balance_by_layer: bool
    lora_dropout_on: Literal["all", "dense"]

class _JobOptions(
    _DataOptions,
    _SavingOptions,
    _OptimizerOptions,
    _BatchOptions,
    _PrecisionOptions,
    _LossOptions,
    _AnsweringOptions,
    _LayoutOptions,
    _TuningOptions,
    _ConventionOptions,
    total=False,
):
    task: Literal["sft", "dpo", "pretrain", "kto", "distill", "reward"]
    model: str | Path
    end_token: Literal["auto", "template", "model"]
    output: str | Path | None
    log_every: int | None
    timeout: float
    profile: bool
    wandb: str | Path | None
    callback: str | Callable[..., object] | Callback | Sequence[str | Callable[..., object] | Callback] | None

class _PlanOptions(_JobOptions, total=False):
    gpus: int | None
    gpu_type: (
        Literal["h100", "h100-pcie", "h800", "h200", "h20", "b200", "a100", "a800", "l40s", "rtx-4090"] | None
    )
    gpu_memory: float | None
    gpus_per_node: int
    host_memory: float | None
    show: int
    trace: bool

class _VerifyOptions(_JobOptions, total=False):
    layers: int | None

class _PreprocessOptions(_EncodingOptions, total=False):
    task: Literal["sft", "dpo", "pretrain", "kto"]
    tokenizer: str | Path
    output: str | Path

class _InspectOptions(_EncodingOptions, total=False):
    task: Literal["sft", "dpo", "pretrain", "kto"] | None
    tokenizer: str | Path | None

class _EvaluateOptions(_JobOptions, total=False):
    rows: str | Path | None

class _RewardLayout(TypedDict, total=False):
    scoring_layout: str | Path | Sequence[str | Path] | None

class _ModelWeights(TypedDict, total=False):
    quantize: Literal["nf4", "int8", "none"] | None
    double_quantize: bool
    rope_scaling: str | Mapping[str, Any] | None
    dtype: Literal["fp32", "bf16", "fp16"] | None

class _ModelLayout(TypedDict, total=False):
    nproc: int | None
    tp: int
    pp: int
    cp: int
    ep: int
    virtual_stages: int
    pipeline_cuts: str | Path | Sequence[str | Path] | None
    sequence_parallel: bool
    micro_batch_tokens: int | None
    kernels: Literal["auto", "torch"]
    threads: int | None
    timeout: float

class _PromptFormat(TypedDict, total=False):
    chat_template: str | Path | None
    chat_template_kwargs: str | Path | Sequence[str | Path] | None
    system: str | Path | None
    sep_token: str | Path | None

class _ModelOptions(_ModelWeights, _ModelLayout, _PromptFormat, _MediaOptions, total=False):
    model: str | Path
    adapter: str | Path | None
    max_length: int | None
    seed: int

class _PromptRows(TypedDict, total=False):
    dataset_info: str | Path | None
    max_samples: int | None
    media_folder: str | Path | None
    shard_layout: Literal["sep", "concat", "marked", "text"] | None
    skip_invalid: bool
    workers: int | None
    columns: str | Path | Sequence[str | Path] | None
    ignore_keys: str | Path | Sequence[str | Path] | None
    alpaca_join: str | None
    model_name: str | Path | Sequence[str | Path] | None
    model_author: str | Path | Sequence[str | Path] | None

class _GenerateOptions(
    _SamplingOptions,
    _RewardOptions,
    _RewardLayout,
    _ModelOptions,
    _PromptRows,
    _GroundingOptions,
    total=False,
):
    data: str | Path | Iterable[Mapping[str, Any]] | Sequence[str | Path | Iterable[Mapping[str, Any]]]
    output: str | Path
    keep: Literal["all", "best", "pairs"]
    min_reward: float | None
    overlong: Literal["error", "drop"]
    resume: bool
    overwrite: bool

class _ChatSampling(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    cache_tokens: int | None

class _ChatOptions(_ModelOptions, _ChatSampling, total=False): ...

class _ReportOptions(TypedDict, total=False):
    output: str | Path | None

class _ConvertOptions(TypedDict, total=False):
    to: Literal["hf", "adapter", "mcore"]
    format: Literal["torch_dist", "legacy"] | None
    tp: int | None
    pp: int | None
    ep: int | None
    expert_layout: Literal["separate", "stacked", "transposed"] | None
    names: Literal["te", "local"] | None
    dtype: Literal["fp32", "bf16", "fp16"] | None
    drop_carried: bool
    base_model: str | Path | None

class _AssembleOptions(TypedDict, total=False):
    decoder: str | Path
    tower: str | Path
    seed: int
    chat_template: str | Path | None

class _CheckOptions(TypedDict, total=False):
    nproc: int | None
    benchmark: bool

class _DemoOptions(TypedDict, total=False):
    offline: bool
    output: str | Path | None

def train(config: str | Path | None = None, **options: Unpack[_JobOptions]) -> Path:
    """Fine-tune a model and return the output folder. Keywords are the command's flags, over a YAML file.

    Raises `InputError` for bad input and `RunError` for a failed run. Under torchrun, a failure on any rank
    ends the process instead.
    """

def plan(config: str | Path | None = None, **options: Unpack[_PlanOptions]) -> Plan:
    """Estimate a job's memory and time in each legal layout. It takes the options of `train`, and reads no weights."""

def verify(config: str | Path | None = None, **options: Unpack[_VerifyOptions]) -> Verdict | None:
    """Compare a job's first steps with plain Transformers. It takes the options of `train`.

    Under torchrun, only rank 0 gets the verdict.
    """

def preprocess(files: object = None, **options: Unpack[_PreprocessOptions]) -> dict[str, int]:
    """Write token shards, and return their counts. The keywords are the options of `megatron-ext preprocess`."""

def inspect(files: object = None, **options: Unpack[_InspectOptions]) -> Iterator[dict[str, Any]]:
    """Yield what `megatron-ext inspect --json` prints. The keywords are the command's options."""

def evaluate(config: str | Path | None = None, **options: Unpack[_EvaluateOptions]) -> dict[str, float]:
    """Score `data` with a model, adapter or checkpoint, and train nothing. The options are those of `train`.

    Return "loss" and the objective's other metrics. With several data entries, each adds "METRIC/NAME" keys.
    `reward` adds the metrics of generated answers, and `rows` names a file for each sample's figures.
    """

def generate(config: str | Path | None = None, **options: Unpack[_GenerateOptions]) -> dict[str, Any]:
    """Answer the prompts in `data` with a model, adapter or checkpoint, and write the answers to `output`.

    Return the counts that the command prints, and the mean of each reward. Under torchrun, only rank 0 gets them.
    """

def chat(config: str | Path | None = None, **options: Unpack[_ChatOptions]) -> list[dict[str, Any]]:
    """Talk to a model, adapter or checkpoint through standard input and output, and return the conversation's turns.

    Keywords are the command's flags, over a YAML file.
    """

def report(
    run: str | Path | Sequence[str | Path], *others: str | Path, **options: Unpack[_ReportOptions]
) -> Path:
    """Write the page of a live or finished run, or one that compares several runs, and return the page's path."""

def convert(source: str | Path, destination: str | Path, **options: Unpack[_ConvertOptions]) -> Conversion:
    """Rewrite a model, checkpoint or adapter in another format, on the CPU.

    Keywords are the command's flags. Raises `InputError` for bad input, and `RunError` if writing or
    checking fails. Either leaves no output.
    """

def assemble(destination: str | Path, **options: Unpack[_AssembleOptions]) -> Assembly:
    """Make a LLaVA-style model from a text `decoder`, a vision `tower` and a new projector, on the CPU.

    Keywords are the command's flags. Raises `InputError` for bad input, and `RunError` if writing or
    checking fails. Either leaves no output.
    """

def check(**options: Unpack[_CheckOptions]) -> Checkup:
    """Compare every fast operation with plain PyTorch on this machine, and train under each kind of parallelism."""

def demo(**options: Unpack[_DemoOptions]) -> Path:
    """Run SFT and then DPO, print an answer from each stage, and return the folder of both runs."""
