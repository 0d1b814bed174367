"""Define the rules for other tools' keys that need more than a line: lists, names, and values with two senses."""

from megatron_ext.options.data import SAME_AS
from megatron_ext.options.foreign.rules import (
    NoEquivalent,
    Rule,
    Settings,
    choice,
    for_tasks,
    in_tasks,
    mapping,
    names,
    number,
    plain,
    provided,
    truth,
    words,
)
from megatron_ext.options.metrics import is_higher_better

_FUSED_LAYERS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "all-router", "all-embedding")
_SCHEMES: dict[object, str | None] = {4: "nf4", 8: "int8", 0: None, "none": None}
_KTO_LOSSES: dict[object, str] = {"kto": "sigmoid", "apo_zero_unpaired": "apo_zero"}
_WITHOUT_SFT_TERM = ("kto",)  # of the tasks in which other tools have one
# The parts of ms-swift's `loss_scale` that are no weights become separate settings.
_LOSS_SCALE_PARTS = SAME_AS | {
    "last_round": in_tasks("sft", "distill", "dpo", train_turns="last_round"),  # a KTO row has one round
    "all": in_tasks("sft", "distill", train_on_prompt=True)  # plain text is always trained whole
    | for_tasks("sft", "distill", "pretrain", advice="this task scores only answers; remove it"),
}
_WHOLE_MODULES = {"word_embeddings": "embed_tokens", "output_layer": "lm_head"}
_METRICS = {
    "loss": "loss",
    "token_acc": "token_accuracy",
    "mean_token_accuracy": "token_accuracy",
    "seq_acc": "exact",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "margin": "margin",
    "logps/chosen": "chosen_log_prob",
    "reward": "reward",
}


def data(setting: str) -> Rule:
    return lambda value: {setting: names(value) or None}


def loss_scale(value: object) -> Settings:
    """Read ms-swift's `loss_scale`, which joins the turns that are trained and rules for their weights with `+`."""
    found: Settings = {"has_loss_scale": True}
    rules = []
    for part in str(value).split("+"):
        if part in _LOSS_SCALE_PARTS:
            found |= _LOSS_SCALE_PARTS[part]
        else:
            rules.append(part)
    return found | {"loss_scale": "+".join(rules)} if rules else found


def token_count(value: object) -> float:
    if not isinstance(number(value), int) or number(value) < 2:
        raise NoEquivalent("give a whole number of tokens")
    return number(value)


def max_model_len(value: object) -> Settings:
    """Read the context that ms-swift's `rope_scaling` stretches a model to."""
    advice = "it is read only beside rope_scaling; add that, or limit the samples with max_length"
    with_scaling = provided(lambda settings: bool(settings.get("rope_scaling")), advice)
    return {"scaled_context": token_count(value)} | with_scaling


def swift_lora_plus(value: object) -> Settings:
    """Read ms-swift's LoRA+ ratio. Its LoRA+ optimizer replaces the one that reads `vit_lr` and `aligner_lr`."""
    return {"lora_plus": value, "one_base_rate": True} if number(value) else {}


def sequence_parallel_size(value: object) -> Settings:
    """Read ms-swift's sequence parallelism as CP. The devices that split a sequence share one per-device batch."""
    return {"cp": value, "devices_per_batch": max(1, int(number(value)))}


def megatron_balance(value: object) -> Settings:
    if number(value) < 0:
        raise NoEquivalent("give a number from 0")
    return {"megatron_balance": number(value)}


def dataset_dir(value: object) -> Settings:
    if str(value).startswith("REMOTE:"):
        raise NoEquivalent("download that repository, and give its folder")
    return {"dataset_info": None if value == "ONLINE" else value}


def one(setting: str, advice: str) -> Rule:
    """Return a rule for a key that takes a list in its tool, and at most one item here."""

    def rule(value: object) -> Settings:
        found = words(value)
        if len(found) > 1:
            raise NoEquivalent(advice)
        return {setting: found[0] if found else None}

    return rule


def targets(value: object) -> Settings:
    targets = words(value)
    if any(name in _FUSED_LAYERS for name in targets):
        raise NoEquivalent("name Hugging Face's modules, such as q_proj k_proj v_proj o_proj, or all-linear")
    return {"lora_targets": ["all-linear"] if targets == ["all"] else targets}


def whole_modules(value: object) -> Settings:
    return {"lora_also_train": [_WHOLE_MODULES.get(name, name) for name in words(value)] or None}


def tokens(value: object) -> Settings:
    if any(token.endswith(".txt") for token in words(value)):
        raise NoEquivalent("give the tokens themselves, as in --add-tokens $(cat FILE.txt)")
    return {"add_tokens": words(value) or None}


def bits(value: object) -> Settings:
    return choice({key: {"quantize": scheme} for key, scheme in _SCHEMES.items()}, "use 4 or 8")(value)


def quantization_method(value: object) -> Settings:
    if plain(value) in ("bnb", "bitsandbytes"):
        return {}
    return provided(
        lambda settings: not settings.get("quantize"), "only bitsandbytes' formats are used; use bnb"
    )


def four_bit_type(value: object) -> Settings:
    if plain(value) == "nf4":
        return {}
    return provided(lambda settings: plain(settings.get("quantize")) != "nf4", "use nf4")


def reference_bits(value: object) -> Settings:
    scheme = bits(value)["quantize"]
    advice = "a reference model is quantized as the policy is; give both the same bits"
    same = provided(lambda settings: plain(settings.get("quantize")) == scheme, advice)
    return {"reference_bits": True} | same


def sft_weight(value: object) -> Settings:
    def can_apply(settings: Settings) -> bool:
        return not plain(value) or plain(settings.get("task")) not in _WITHOUT_SFT_TERM

    return {"sft_weight": value} | provided(can_apply, "KTO has no SFT term here; remove it")


def warmup(value: object) -> Settings:
    return {"warmup_ratio" if 0 < number(value) < 1 else "warmup_steps": number(value) or None}


def loss(value: object) -> Settings:
    if plain(value) in ("nll", "chunked_nll"):
        return {}
    if plain(value) == "dft":
        tasks = ("sft", "pretrain")  # TRL's SFTTrainer does both
        return in_tasks(*tasks, loss="dft") | for_tasks(
            *tasks, advice="it is a loss of SFT; see --loss for a pair's"
        )
    if isinstance(plain(value), str) and plain(value) in _KTO_LOSSES:
        return {"task": "kto", "loss": _KTO_LOSSES[plain(value)]}
    return one("loss", "give one loss; --sft-weight adds an SFT term")(value)


def schedule_details(value: object) -> Settings:
    details = mapping(value)
    known = {"min_lr": "min_lr", "num_decay_steps": "decay_steps"}
    if details.keys() - known.keys():
        raise NoEquivalent("only min_lr and num_decay_steps are read; see --lr-schedule")
    return {known[name]: number(figure) for name, figure in details.items()}


def resume(value: object) -> Settings:
    if isinstance(plain(value), bool):
        return {"resume": True} if truth(value) else {}
    return {"resume_from": value}


def best_metric(value: object) -> Settings:
    """Read the name of another tool's validation metric, if we compute the same."""
    name = str(plain(value)).removeprefix("eval_")
    if name == "accuracy":
        advice = (
            "it is a mean over samples, which is not computed here; use --best-by token_accuracy or exact"
        )
        return {"best_by": "accuracy"} | for_tasks("reward", advice=advice)
    if name not in _METRICS:
        raise NoEquivalent(f"use one of {', '.join(_METRICS)}, or see --best-by")
    return {"best_by": _METRICS[name]}


def greater_is_better(value: object) -> Settings:
    is_greater = truth(value)
    return provided(
        lambda settings: (
            is_higher_better(str(settings.get("best_by") or "loss").removeprefix("eval_")) == is_greater
        ),
        "the best step would be the worst; each metric of --best-by has its own direction, so remove it",
    )


def do_sample(value: object) -> Settings:
    """Read whether answers are sampled, which the temperature alone decides here."""
    samples = truth(value)

    def agrees(settings: Settings) -> bool:
        generates = settings.get("reward") or settings.get("sample_prompts")
        return not generates or bool(plain(settings.get("temperature"))) == samples

    return provided(
        agrees, "answers are sampled at a temperature above 0, and are greedy without one; remove it"
    )


def log_interval(value: object) -> Settings:
    return {"log_every": number(value)} if number(value) >= 1 else {}


def report_to(value: object) -> Settings:
    return {"to_wandb": True} if "wandb" in words(value) else {}
