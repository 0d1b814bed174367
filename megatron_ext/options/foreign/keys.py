"""List the other tools' keys that have an equivalent here. `unread` lists the ignored and refused keys."""

from megatron_ext.options.foreign import conversions, prompt_formats
from megatron_ext.options.foreign.deepspeed import deepspeed
from megatron_ext.options.foreign.rules import (
    Rule,
    Settings,
    choice,
    each,
    for_tasks,
    in_tasks,
    interval,
    plain,
    positive,
    provided,
    switch,
    to,
    truth,
)

_TASKS = "the tasks here are SFT, DPO, KTO, reward models, distillation and pretraining"
_STAGES = {"sft": "sft", "dpo": "dpo", "pt": "pretrain", "kto": "kto", "rm": "reward"}
_COSINE_DECAY = provided(
    lambda settings: "cosine_decay" in settings,
    "its decay is exponential unless lr_wsd_decay_style is cosine, which is the only one here; add that",
)
_WITH_REWARD = provided(
    lambda settings: bool(settings.get("reward")),
    "there is no ROUGE or BLEU here; add --reward to judge the generated answers, or remove it",
)
_DTYPES: dict[object, Settings] = {
    "bfloat16": {"dtype": "bf16"},
    "float16": {"dtype": "fp16"},
    "float32": {"fallback_dtype": "fp32"},  # beside `bf16: true` it means master weights, as we keep
    "auto": {},
}


_TASK_AND_MODEL: dict[str, Rule] = {
    "stage": choice({stage: {"task": task} for stage, task in _STAGES.items()}, _TASKS),
    "rlhf_type": choice(
        {
            "dpo": {"task": "dpo"},
            "orpo": {"task": "dpo", "loss": "orpo"},
            "simpo": {"task": "dpo", "loss": "simpo"},
            "kto": {"task": "kto"},
            "rm": {"task": "reward"},
        },
        "use dpo, orpo, simpo, kto or rm; --loss lists more losses of a pair, and --task distill needs no sampling",
    ),
    "use_chat_template": switch({}, {"task": "pretrain"}),
    "model_name_or_path": to("model"),
    "output_dir": to("output"),
    **each(
        "adapter_name_or_path adapters", conversions.one("adapter", "merge all but the last with `convert`")
    ),
    "bf16": switch({"dtype": "bf16"}, {"fallback_dtype": "fp32"}),
    "pure_bf16": switch({"dtype": "bf16"}),
    "fp16": switch({"dtype": "fp16"}),
    "torch_dtype": choice(_DTYPES, "use bfloat16, float16 or float32"),
}

_WEIGHTS: dict[str, Rule] = {
    "train_from_scratch": switch({"from_scratch": True}),
    **each("quantization_bit quant_bits", conversions.bits),
    "load_in_4bit": switch({"quantize": "nf4"}),
    "load_in_8bit": switch({"quantize": "int8"}),
    **each("quantization_method quant_method", conversions.quantization_method),
    **each("quantization_type bnb_4bit_quant_type", conversions.four_bit_type),
    **each(
        "double_quantization bnb_4bit_use_double_quant use_bnb_nested_quant", to("double_quantize", truth)
    ),
    "ref_model_quantization_bit": conversions.reference_bits,
    "max_model_len": conversions.max_model_len,
}

_DATA: dict[str, Rule] = {
    "dataset": conversions.data("data"),
    "dataset_name": to("data"),
    "dataset_config": to("subset"),
    "dataset_train_split": to("train_split"),
    "dataset_test_split": to("test_split"),
    **each("eval_dataset val_dataset", conversions.data("eval_data")),
    "dataset_dir": conversions.dataset_dir,
    "media_dir": to("media_folder"),
    **each("val_size split_dataset_ratio", positive("eval_split")),
    **each("cutoff_len max_seq_length", to("max_length")),
    "truncation_strategy": choice(
        {
            "delete": {"overlong": "drop"},
            "right": {"overlong": "cut"},
            "raise": {"overlong": "error"},
            "split": for_tasks("pretrain", advice="only --task pretrain splits a text; use delete or right"),
        },
        "use delete, or right to keep a sample's start",
    ),
    "disable_ignore_empty_think": switch({"masks_where_thinking_is_optional": False}),
    "mask_history": switch({"train_turns": "last"}),
    "packing": to("packing", truth),
    "neat_packing": switch({"neat_packing": True}),
    "packing_length": to("packing_length", conversions.token_count),
    "assistant_only_loss": to("assistant_only", truth),
    "completion_only_loss": to("completion_only", truth),
    "dataset_shuffle": switch({}, {"first_rows": True}),
    "val_dataset_shuffle": switch({"draws_validation": True}),
    "use_hf": switch({"on_modelscope": False}),
    "template": prompt_formats.template([*prompt_formats.FACTORY, *prompt_formats.SWIFT]),
    "enable_thinking": switch({}, prompt_formats.NO_THINKING),
    "chat_template_path": to("chat_template"),
    "default_system": to("system"),
    **each("add_special_tokens new_special_tokens", conversions.tokens),
    "dataset_text_field": lambda value: {} if value == "text" else {"columns": [f"text={value}"]},
    "disable_shuffling": switch({"shuffle": False}),
    "train_dataloader_shuffle": switch({}, {"shuffle": False}),
    "image_max_pixels": to("max_pixels"),
    "norm_bbox": choice(
        {"norm1000": {"box_unit": "thousandths"}, "none": {"box_unit": "pixels"}}, "use norm1000 or none"
    ),
    "video_maxlen": to("max_frames"),
    "use_audio_in_video": to("audio_in_video", truth),
}

_WHAT_TRAINS: dict[str, Rule] = {
    **each(
        "finetuning_type tuner_type train_type",
        choice(
            {
                "full": {"tuning": "full"},
                "lora": {"tuning": "lora"},
                "lora_llm": {"tuning": "lora", "tower": "full", "projector": "full"},
            },
            "use full or lora",
        ),
    ),
    "use_peft": switch({"tuning": "lora"}, {"tuning": "full"}),
    "lora_r": to("lora_rank"),
    **each("lora_target target_modules lora_target_modules", conversions.targets),
    **each("additional_target modules_to_save lora_modules_to_save", conversions.whole_modules),
    "use_rslora": to("rslora", truth),
    "loraplus_lr_ratio": to("lora_plus"),
    "lorap_lr_ratio": conversions.swift_lora_plus,
    "pissa_init": switch({"lora_init": "pissa"}),
    "init_weights": choice({True: {}, "pissa": {"lora_init": "pissa"}}, "use true or pissa"),
    **each("freeze_vision_tower freeze_vit", to("freeze_tower", truth)),
    **each("freeze_multi_modal_projector freeze_aligner", to("freeze_projector", truth)),
    **each("freeze_language_model freeze_llm", to("freeze_decoder", truth)),
}

_OBJECTIVE: dict[str, Rule] = {
    **each("moe_aux_loss_coef router_aux_loss_coef", to("balance_loss")),
    "moe_aux_loss_coeff": conversions.megatron_balance,
    "pref_beta": to("beta"),
    **each("pref_loss loss_type", conversions.loss),
    **each("pref_ftx rpo_alpha cpo_alpha", conversions.sft_weight),
    "use_dft_loss": switch(in_tasks("sft", loss="dft")),
    "enable_dft_loss": switch(in_tasks("sft", "pretrain", loss="dft")),
    "dpo_label_smoothing": to("label_smoothing"),
    "kto_chosen_weight": to("desirable_weight"),
    "kto_rejected_weight": to("undesirable_weight"),
    "center_rewards_coefficient": to("center_rewards"),
    "simpo_gamma": to("simpo_margin"),
    "ref_model": to("reference_model"),
    **each(
        "ref_model_adapters ref_adapters", conversions.one("reference_model", "merge them with `convert`")
    ),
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
    "lr_scheduler_kwargs": conversions.schedule_details,
    "lr_decay_style": choice(
        {name: {"lr_schedule": name} for name in ("cosine", "linear", "constant")}
        | {"wsd": {"lr_schedule": "wsd"} | _COSINE_DECAY},
        "use cosine, linear, constant or WSD",
    ),
    "lr_wsd_decay_iters": to("decay_steps"),
    "lr_wsd_decay_style": choice({"cosine": {"cosine_decay": True}}, "use cosine"),
    "lr_decay_iters": positive("decay_end"),
    "deepspeed": deepspeed,
    "lr_warmup_iters": positive("warmup_steps"),
    "lr_warmup_fraction": positive("warmup_ratio"),
    "adam_epsilon": to("adam_eps"),
    "max_grad_norm": to("clip_grad"),
}

_LAYOUT: dict[str, Rule] = {
    "tensor_model_parallel_size": to("tp"),
    "pipeline_model_parallel_size": to("pp"),
    "context_parallel_size": to("cp"),
    "sequence_parallel_size": conversions.sequence_parallel_size,
    "expert_model_parallel_size": to("ep"),
    "optimizer_cpu_offload": to("offload_optimizer", truth),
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
    "resume_from_checkpoint": conversions.resume,
    **each("eval_steps eval_interval", interval("eval_every")),
    **each(
        "eval_strategy evaluation_strategy",
        choice(
            {
                "steps": {"validates": True},
                "no": {"validates": False},
                "epoch": {"validates": True, "eval_by_epoch": True},
            },
            "use steps, epoch or no",
        ),
    ),
    "load_best_model_at_end": to("keep_best", truth),
    "metric_for_best_model": conversions.best_metric,
    "greater_is_better": conversions.greater_is_better,
    "predict_with_generate": switch(_WITH_REWARD),
    "do_sample": conversions.do_sample,
    **each("early_stopping_steps early_stop_interval", positive("early_stop")),
    **each("logging_steps log_interval", conversions.log_interval),
    "report_to": conversions.report_to,
    "wandb_project": to("project"),
}

READ = _TASK_AND_MODEL | _WEIGHTS | _DATA | _WHAT_TRAINS | _OBJECTIVE | _OPTIMIZATION | _LAYOUT | _SAVING

_SAME_SENSE = """model max_length max_samples max_pixels video_fps system lora_rank lora_alpha lora_dropout
    merge_lora beta label_smoothing discopop_tau lr min_lr weight_decay adam_beta1 adam_beta2 adam_eps clip_grad
    seed micro_batch_size global_batch_size sequence_parallel desirable_weight undesirable_weight
    model_name model_author video_max_pixels max_new_tokens temperature top_p"""

# Our names that the other tools have too. In a run of theirs, these are dropped where they have no effect.
SHARED: dict[str, Rule] = {
    **{name: to(name) for name in _SAME_SENSE.split()},
    "warmup_ratio": positive("warmup_ratio"),
    "warmup_steps": conversions.warmup,
    "top_k": positive("top_k"),
    "add_tokens": conversions.tokens,
    "loss_scale": conversions.loss_scale,
    "train_on_prompt": to("train_on_prompt", truth),
    "rope_scaling": lambda value: {"rope_scaling": None if plain(value) in (False, "none") else value},
    "dtype": lambda value: dict(_DTYPES.get(str(value), {"dtype": value})),
    "overlap_grad_reduce": lambda value: {"overlap_grad_reduce": value} if value in ("on", "off") else {},
    "optimizer": choice(
        {"adam": {}, "lorap": {}, "torch": {"optimizer": "torch"}, "apex": {"optimizer": "apex"}},
        "AdamW is the only optimizer; remove it",
    ),
}
