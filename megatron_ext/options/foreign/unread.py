"""List the other tools' keys that have no equivalent here: harmless ones are ignored, and the rest refused."""

from megatron_ext.options.foreign.rules import Rule, each, ignored, only

_IGNORED = {
    "loading": """trust_remote_code cache_dir use_fast_tokenizer low_cpu_mem_usage offload_folder
        hf_hub_token ms_hub_token om_hub_token hub_token model_type check_model load_args resize_vocab
        use_cpu_initialization lora_task_type ignore_args_error use_cache use_kv_cache visual_inputs
        bnb_4bit_compute_dtype bnb_4bit_quant_storage quantization_device_map""",
    "preparing data": """preprocessing_num_workers preprocessing_batch_size dataset_num_proc overwrite_cache
        load_from_cache_file lazy_tokenize data_shared_file_system remove_unused_columns label_names
        download_mode dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor padding_free mlp_padding_free padding_side pad_to_multiple_of pad_token
        packing_num_proc eval_packing buffer_size shuffle_buffer_size""",
    "kernels": """flash_attn attn_impl attn_implementation attention_backend vit_attn_impl use_liger_kernel
        enable_liger_kernel use_unsloth use_unsloth_gc use_v1_kernels tuner_backend use_logits_to_keep tf32
        torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps
        cross_entropy_loss_fusion cross_entropy_fusion_impl masked_softmax_fusion bias_dropout_fusion
        bias_activation_fusion apply_rope_fusion gradient_accumulation_fusion attention_softmax_in_fp32
        upcast_layernorm upcast_lmhead_output accumulate_allreduce_grads_in_fp32 experts_impl
        moe_grouped_gemm moe_permute_fusion moe_shared_expert_overlap moe_token_dispatcher_type
        moe_router_dtype moe_enable_deepep expert_tensor_parallel_size""",
    "memory": """gradient_checkpointing_kwargs activation_checkpointing_kwargs vit_gradient_checkpointing
        use_reentrant_gc recompute_modules activation_offloading
        optimizer_offload_fraction use_precision_aware_optimizer manual_gc manual_gc_steps
        precompute_ref_log_probs precompute_ref_batch_size""",
    "processes": """zero_hpz_partition_size fsdp fsdp_config fsdp_transformer_layer_cls_to_wrap
        ddp_timeout ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers local_rank
        overlap_param_gather overlap_p2p_comm tp_comm_overlap decoder_first_pipeline_num_layers
        decoder_last_pipeline_num_layers pipeline_model_parallel_layout""",
    "validation": """do_eval per_device_eval_batch_size eval_accumulation_steps eval_on_start eval_iters
        eval_on_each_dataset bf16_full_eval fp16_full_eval prediction_loss_only compute_accuracy
        acc_strategy""",
    "saving": """save_safetensors safe_serialization max_shard_size no_save_rng async_save add_version
        create_checkpoint_symlink save_on_each_node pissa_convert pissa_iter""",
    "logging": """plot_loss run_name logging_dir logging_strategy logging_first_step log_level disable_tqdm
        log_on_each_node tensorboard_dir wandb_exp_name use_swanlab swanlab_project swanlab_run_name
        swanlab_exp_name swanlab_mode print_param_status include_num_input_tokens_seen
        include_effective_tokens_per_second skip_memory_metrics""",
    "adapters on embeddings, which are refused as targets": "loraplus_lr_embedding lorap_emb_lr",
    "details of something that is refused when it is switched on": """fp8_backend fp8_recipe
        fp8_param_gather fp8_enable_fsdp_float8_all_gather
        freeze_trainable_layers freeze_trainable_modules oft_rank oft_block_size oft_target galore_rank
        galore_target galore_scale galore_layerwise apollo_rank apollo_target apollo_scale apollo_scale_type
        apollo_layerwise badam_mode badam_switch_mode badam_switch_interval badam_verbose asft_alpha
        eaft_alpha kt_config kt_cpu_activation kt_weight_path
        kt_non_expert_weight_path num_labels problem_type""",
}

_ADAMW = "AdamW with fp32 state is the only optimizer; remove it"
_LORA = "only LoRA, rsLoRA and PiSSA are offered; remove it"
_CONFIG = "change the model's config.json instead"
_LOCAL_COPY = "download that with `hf download`, and give its folder"
_PLAIN_LOSS = "remove it; --loss lists the losses of a pair"

# Each line: keys, the values that ask for nothing, and the advice for any other value.
_REFUSED: list[tuple[str, tuple[object, ...], str]] = [
    ("do_train", (True,), "to score without training, use `evaluate` and remove it"),
    ("do_predict", (False,), "remove it, and run `generate` after training"),
    ("eval_use_evalscope", (False,), "remove it; --reward judges generated answers in each validation"),
    (
        "num_beams repetition_penalty length_penalty",
        (1,),
        "answers are greedy or sampled as they are; remove it",
    ),
    ("task_type", ("causal_lm",), "only language models are trained"),
    ("perform_initialization", (False,), "to start from random weights, use --from-scratch"),
    ("finetune", (True,), "use --resume or --resume-from"),
    ("resume_only_model ignore_data_skip no_load_optim no_load_rng", (False,), "give the step as --model"),
    ("model_revision ref_model_revision", ("main", "master"), _LOCAL_COPY),
    ("shift_attn mixture_of_depths mtp_num_layers", (False,), _CONFIG),
    ("model_init_kwargs model_kwargs megatron_extra_kwargs", (), _CONFIG),
    ("ENV", (), "export the variables"),
    ("external_plugins custom_register_path callbacks", (), "see --callback, --loss and --columns"),
    ("use_kt", (False,), "remove it; to save memory, see --quantize, --tp and --pp"),
    (
        "mcore_model mcore_adapter mcore_ref_model mcore_ref_adapter",
        (),
        "give the Hugging Face folder; see `convert`",
    ),
    ("fp8_format fp4_format", (), "use --transformer-engine --fp8"),
    # Data
    ("streaming dataset_streaming", (False,), "data is tokenized before the run; cap it with --max-samples"),
    ("tokenized_path cached_dataset cached_val_dataset", (), "give the rows, or `preprocess` them to shards"),
    ("datasets custom_dataset_info", (), "list the files or hub names after --data"),
    ("mix_strategy interleave_probs interleave_prob", ("concat",), "use --data-weights"),
    ("ignore_pad_token_for_loss add_non_thinking_prefix", (True,), "remove it"),
    ("tool_format agent_template response_prefix eos_token", (), "give a Jinja file as --chat-template"),
    ("preserve_thinking", (False,), "the template decides that; see --chat-template-kwargs"),
    ("truncation_mode", ("keep_start",), "use keep_start, or --overlong drop"),
    ("max_prompt_length max_completion_length", (), "--max-length is the only limit"),
    ("group_by_length auto_find_batch_size", (False,), "no padding is computed; remove it"),
    ("dataloader_drop_last", (False,), "remove it; --drop-last leaves out an epoch's short last step"),
    (
        "packing_strategy",
        ("bfd", "binpack", "sequential"),
        "a sample is never split over two packs; remove it",
    ),
    ("data_seed", (42,), "--seed decides the order of the samples"),
    ("image_min_pixels", (1024,), "replace it with --min-pixels, which overrides the model's minimum"),
    # What trains
    ("use_dora use_llama_pro", (False,), _LORA),
    ("lora_bias", ("none",), _LORA),
    ("target_regex target_parameters lora_target_parameters", (), "name the modules with --lora-targets"),
    ("create_new_adapter", (False,), "merge the old adapter with `convert`, and give that as --model"),
    (
        "freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters "
        "trainable_parameters_regex freeze_extra_modules lisa_activated_layers",
        (0,),
        "freeze whole parts with --tower, --projector and --decoder, or use --lora-rank",
    ),
    # Objective
    ("use_asft_loss use_eaft_loss", (False,), "SFT uses cross-entropy, or --loss dft; remove it"),
    ("neftune_noise_alpha label_smoothing_factor", (0,), "SFT uses cross-entropy alone; remove it"),
    ("pref_bco_weight use_weighting sync_ref_model reference_free", (0,), _PLAIN_LOSS),
    ("ld_alpha loss_weights", (1,), _PLAIN_LOSS),
    ("f_divergence_type", ("reverse_kl",), "write that loss as --loss FILE.py:FUNCTION"),
    ("calculate_per_token_loss average_tokens_across_devices", (True,), "see --loss-average"),
    ("moe_router_load_balancing_type", ("aux_loss", "global_aux_loss"), "use aux_loss"),
    ("moe_z_loss_coeff", (0,), "--balance-loss is the only loss on routers; remove it"),
    ("moe_expert_capacity_factor", (0,), "no token is dropped; remove it"),
    # Optimization
    ("optim", ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"), _ADAMW),
    ("use_galore use_apollo use_badam use_adam_mini use_muon optim_args", (False,), _ADAMW),
    ("exp_avg_dtype exp_avg_sq_dtype main_grads_dtype main_params_dtype", ("fp32",), _ADAMW),
    ("lr_warmup_init", (0,), "the warm-up starts at zero; remove it"),
    ("max_epochs", (), "use --epochs"),
    # Layout and saving
    ("ray_num_workers use_ray", (1, False), "use --nproc, or torchrun for several nodes"),
    ("push_to_hub", (False,), "upload OUTPUT/model afterwards with `hf upload`"),
]

# Only the files of LLaMA-Factory's `v1` trainer have these.
_V1 = """train_dataset model_class init_config peft_config kernel_config quant_config dist_config optim_config
    lr_scheduler_config batching_strategy batching_workers"""
V1_KEYS = frozenset(_V1.split())

UNREAD: dict[str, Rule] = each(" ".join(_IGNORED.values()), ignored)
for _keys, _harmless, _advice in _REFUSED:
    UNREAD |= each(_keys, only(*_harmless, [], {}, advice=_advice))
