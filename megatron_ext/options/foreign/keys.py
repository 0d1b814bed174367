"""The other tools' keys that have an equivalent here. `unread` has those that are ignored or refused."""

from megatron_ext.options.foreign.rules import (
    NoEquivalent,
    Rule,
    Settings,
    choice,
    differing,
    each,
    for_tasks,
    ignored,
    interval,
    mapping,
    names,
    number,
    only,
    plain,
    positive,
    provided,
    switch,
    to,
    truth,
    words,
)

_TASKS = "the tasks here are SFT, DPO and pretraining"
_SFT_TERM = "the SFT term is a mean over the step's chosen tokens"
_PACKING = (
    "a batch here counts samples, and is never padded; remove it, and multiply the batch size by the samples "
    "in a pack"
)
_PLACEHOLDERS = "write it into a copy of the self-cognition rows, or leave that dataset out"
_NO_THINKING = {"chat_template_kwargs": ["enable_thinking=false"]}
_PROMPT_FORMATS = ("default", "empty", "alpaca", "vicuna", "fewshot", "dummy")  # no model's own
_FUSED_LAYERS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "all-router", "all-embedding")
_WHOLE_MODULES = {"word_embeddings": "embed_tokens", "output_layer": "lm_head"}
_DTYPES: dict[object, Settings] = {
    "bfloat16": {"dtype": "bf16"},
    "float16": {"dtype": "fp16"},
    "float32": {"fallback_dtype": "fp32"},  # beside `bf16: true` it means master weights, as we keep
    "auto": {},
}


def _template(value: object) -> Settings:
    name = str(value)
    if name in _PROMPT_FORMATS:
        raise NoEquivalent("the model's own template is used; replace this key with --chat-template")
    return {"template": name} | (_NO_THINKING if name.endswith(("_nothink", "_nothinking")) else {})


def _data(setting: str) -> Rule:
    def rule(value: object) -> Settings:
        entries = names(value)
        counted = isinstance(entries, list) and any(isinstance(e, str) and "#" in e for e in entries)
        how = {"differs": "NAME#N takes the first N rows, not a random N"} if counted else {}
        return {setting: entries or None} | how

    return rule


def _has_no_placeholders(settings: Settings) -> bool:
    """ms-swift writes the model's name and author into one dataset only."""
    return not any("self-cognition" in entry for entry in words(settings.get("data")))


def _dataset_dir(value: object) -> Settings:
    if str(value).startswith("REMOTE:"):
        raise NoEquivalent("download that repository, and give its folder")
    return {"dataset_info": None if value == "ONLINE" else value}


def _one(setting: str, way: str) -> Rule:
    def rule(value: object) -> Settings:
        if len(found := words(value)) > 1:
            raise NoEquivalent(way)
        return {setting: found[0] if found else None}

    return rule


def _targets(value: object) -> Settings:
    targets = words(value)
    if any(name in _FUSED_LAYERS for name in targets):
        raise NoEquivalent("name Hugging Face's modules, such as q_proj k_proj v_proj o_proj, or all-linear")
    return {"lora_targets": ["all-linear"] if targets == ["all"] else targets}


def _whole_modules(value: object) -> Settings:
    return {"lora_also_train": [_WHOLE_MODULES.get(name, name) for name in words(value)] or None}


def _tokens(value: object) -> Settings:
    if any(token.endswith(".txt") for token in words(value)):
        raise NoEquivalent("give the tokens themselves, as in --add-tokens $(cat FILE.txt)")
    return {"add_tokens": words(value) or None}


def _warmup(value: object) -> Settings:
    return {"warmup_ratio" if 0 < number(value) < 1 else "warmup_steps": number(value) or None}


def _loss(value: object) -> Settings:
    if plain(value) in ("nll", "chunked_nll"):
        return {}
    return _one("loss", "give one loss; --sft-weight adds an SFT term")(value)


def _schedule_details(value: object) -> Settings:
    details = mapping(value)
    known = {"min_lr": "min_lr", "num_decay_steps": "decay_steps"}
    if details.keys() - known.keys():
        raise NoEquivalent("only min_lr and num_decay_steps are read; see --lr-schedule")
    return {known[name]: number(figure) for name, figure in details.items()}


def _resume(value: object) -> Settings:
    if isinstance(plain(value), bool):
        return {"resume": True} if truth(value) else {}
    return {"resume_from": value}


def _log_interval(value: object) -> Settings:
    return {"log_every": number(value)} if number(value) >= 1 else {}


def _report_to(value: object) -> Settings:
    return {"to_wandb": True} if "wandb" in words(value) else {}


def _tuning(name: str) -> Settings:
    return {"tuning": name}


_TASK_AND_MODEL: dict[str, Rule] = {
    "stage": choice({"sft": {"task": "sft"}, "dpo": {"task": "dpo"}, "pt": {"task": "pretrain"}}, _TASKS),
    "rlhf_type": choice(
        {
            "dpo": {"task": "dpo"},
            "orpo": {"task": "dpo", "loss": "orpo"},
            "simpo": {"task": "dpo", "loss": "simpo"},
        },
        "use dpo, orpo or simpo; --loss lists more losses of a pair",
    ),
    "use_chat_template": switch({}, {"task": "pretrain"}),
    "model_name_or_path": to("model"),
    "output_dir": to("output"),
    **each("adapter_name_or_path adapters", _one("adapter", "merge all but the last with `convert`")),
    "bf16": switch({"dtype": "bf16"}, {"fallback_dtype": "fp32"}),
    "pure_bf16": switch({"dtype": "bf16"}),
    "fp16": switch({"dtype": "fp16"}),
    "torch_dtype": choice(_DTYPES, "use bfloat16, float16 or float32"),
}

_DATA: dict[str, Rule] = {
    **each("dataset dataset_name", _data("data")),
    **each("eval_dataset val_dataset", _data("eval_data")),
    "dataset_dir": _dataset_dir,
    "media_dir": to("media_folder"),
    **each("val_size split_dataset_ratio", positive("eval_split")),
    **each("cutoff_len max_seq_length", to("max_length")),
    "truncation_strategy": choice(
        {
            "delete": {"overlong": "drop"},
            "right": {"overlong": "cut"},
            "raise": {"overlong": "error"},
            "split": for_tasks("pretrain", way="only --task pretrain splits a text; use delete or right"),
        },
        "use delete, or right to keep a sample's start",
    ),
    "loss_scale": choice(
        {
            "default": {},
            "last_round": for_tasks("dpo", way="SFT trains every answer; give the earlier ones `weight: 0`"),
            "all": for_tasks("pretrain", way="only --task pretrain trains whole texts"),
        },
        "every answer is trained alike; --chat-template-kwargs enable_thinking=false leaves an empty "
        "reasoning block untrained",
    ),
    "packing": switch(
        for_tasks("pretrain", way=_PACKING),
        for_tasks("sft", "dpo", way="plain text is always joined, and split into windows; remove it"),
    ),
    "neat_packing": only(False, way=_PACKING),
    **each("model_name model_author", lambda _: provided(_has_no_placeholders, _PLACEHOLDERS)),
    "template": _template,
    "enable_thinking": switch({}, _NO_THINKING),
    "chat_template_path": to("chat_template"),
    "default_system": to("system"),
    **each("add_special_tokens new_special_tokens", _tokens),
    "dataset_text_field": lambda value: {} if value == "text" else {"columns": [f"text={value}"]},
    "disable_shuffling": switch({"shuffle": False}),
    "train_dataloader_shuffle": switch({}, {"shuffle": False}),
    "image_max_pixels": to("max_pixels"),
    "video_max_pixels": differing(ignored, "--max-pixels limits video frames too, not video_max_pixels"),
    "video_maxlen": to("max_frames"),
    "use_audio_in_video": to("audio_in_video", truth),
}

_WHAT_TRAINS: dict[str, Rule] = {
    **each(
        "finetuning_type tuner_type train_type",
        choice(
            {
                "full": _tuning("full"),
                "lora": _tuning("lora"),
                "lora_llm": _tuning("lora") | {"tower": "full", "projector": "full"},
            },
            "use full or lora",
        ),
    ),
    "use_peft": switch(_tuning("lora"), _tuning("full")),
    "lora_r": to("lora_rank"),
    **each("lora_target target_modules lora_target_modules", _targets),
    **each("additional_target modules_to_save lora_modules_to_save", _whole_modules),
    "use_rslora": to("rslora", truth),
    "pissa_init": switch({"lora_init": "pissa"}),
    "init_weights": choice({True: {}, "pissa": {"lora_init": "pissa"}}, "use true or pissa"),
    **each("freeze_vision_tower freeze_vit", to("freeze_tower", truth)),
    **each("freeze_multi_modal_projector freeze_aligner", to("freeze_projector", truth)),
    **each("freeze_language_model freeze_llm", to("freeze_decoder", truth)),
}

_OBJECTIVE: dict[str, Rule] = {
    "pref_beta": to("beta"),
    **each("pref_loss loss_type", _loss),
    **each("pref_ftx rpo_alpha cpo_alpha", differing(to("sft_weight"), _SFT_TERM)),
    "dpo_label_smoothing": to("label_smoothing"),
    "simpo_gamma": to("simpo_margin"),
    "ref_model": to("reference_model"),
    **each("ref_model_adapters ref_adapters", _one("reference_model", "merge them with `convert`")),
    "disable_dropout": to("no_dropout", truth),
}

_OPTIMIZATION: dict[str, Rule] = {
    **each("max_steps train_iters", positive("steps")),
    "num_train_epochs": to("epochs"),
    "per_device_train_batch_size": to("micro_batch_size"),
    "gradient_accumulation_steps": to("gradient_accumulation"),
    "learning_rate": to("lr"),
    "vit_lr": to("tower_lr"),
    "aligner_lr": to("projector_lr"),
    "lr_scheduler_type": choice(
        {
            **{name: {"lr_schedule": name} for name in ("cosine", "linear")},
            "cosine_with_min_lr": {"lr_schedule": "cosine"},
            "constant": {"lr_schedule": "constant", "no_warmup": True},
            "constant_with_warmup": {"lr_schedule": "constant"},
            "warmup_stable_decay": {"lr_schedule": "wsd"},
        },
        "use cosine, linear, constant_with_warmup or warmup_stable_decay",
    ),
    "lr_scheduler_kwargs": _schedule_details,
    "lr_decay_style": choice(
        {name: {"lr_schedule": name} for name in ("cosine", "linear", "constant", "wsd")},
        "use cosine, linear, constant or WSD",
    ),
    "lr_wsd_decay_iters": differing(to("decay_steps"), "WSD decays along a cosine"),
    "lr_warmup_iters": positive("warmup_steps"),
    "lr_warmup_fraction": positive("warmup_ratio"),
    "adam_epsilon": to("adam_eps"),
    "max_grad_norm": to("clip_grad"),
}

_LAYOUT: dict[str, Rule] = {
    "tensor_model_parallel_size": to("tp"),
    "pipeline_model_parallel_size": to("pp"),
    "virtual_pipeline_model_parallel_size": to("virtual_stages"),
    "use_distributed_optimizer": to("distributed_optimizer", truth),
    **each("gradient_checkpointing activation_checkpointing", to("recompute", truth)),
    "disable_gradient_checkpointing": switch({"recompute": False}, {"recompute": True}),
    "recompute_granularity": choice(
        {"full": {"recompute": True}, "selective": {}, "none": {}}, "use full, selective or none"
    ),
    "recompute_method": choice({"uniform": {}, "block": {"some_layers": True}}, "use uniform or block"),
    "recompute_num_layers": to("layer_count"),
}

_SAVING: dict[str, Rule] = {
    **each("save_steps save_interval", interval("save_every")),
    "save_strategy": choice(
        {"steps": {}, "epoch": {"save_when": "epoch"}, "no": {"save_when": 0}},
        "use steps, epoch or no; --keep-best keeps the best step",
    ),
    "save_total_limit": positive("keep_checkpoints", otherwise="all"),
    **each("save_only_model no_save_optim", to("save_weights_only", truth)),
    "overwrite_output_dir": switch({"overwrite": True}),
    "resume_from_checkpoint": _resume,
    **each("eval_steps eval_interval", interval("eval_every")),
    **each(
        "eval_strategy evaluation_strategy",
        choice({"steps": {}, "no": {}, "epoch": {"eval_by_epoch": True}}, "use steps, epoch or no"),
    ),
    "load_best_model_at_end": to("keep_best", truth),
    **each("early_stopping_steps early_stop_interval", positive("early_stop")),
    **each("logging_steps log_interval", _log_interval),
    "report_to": _report_to,
    "wandb_project": to("project"),
}

READ = _TASK_AND_MODEL | _DATA | _WHAT_TRAINS | _OBJECTIVE | _OPTIMIZATION | _LAYOUT | _SAVING

_SAME_SENSE = """model max_length max_samples max_pixels video_fps system lora_rank lora_alpha lora_dropout
    merge_lora beta label_smoothing discopop_tau lr min_lr weight_decay adam_beta1 adam_beta2 adam_eps clip_grad
    seed micro_batch_size global_batch_size sequence_parallel"""

# Our names that the other tools have too. In a run of theirs, these are dropped where they have no effect.
SHARED: dict[str, Rule] = {
    **{name: to(name) for name in _SAME_SENSE.split()},
    "warmup_ratio": positive("warmup_ratio"),
    "warmup_steps": _warmup,
    "add_tokens": _tokens,
    "dtype": lambda value: dict(_DTYPES.get(str(value), {"dtype": value})),
    "overlap_grad_reduce": lambda value: {"overlap_grad_reduce": value} if value in ("on", "off") else {},
    "optimizer": choice(
        {"adam": {}, "torch": {"optimizer": "torch"}, "apex": {"optimizer": "apex"}},
        "AdamW is the only optimizer; remove it",
    ),
}
