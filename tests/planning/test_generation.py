"""Test `plan`'s generation phase against the sampler's real tensors, and against figures worked out by hand."""

import json
import pickle

import pytest

from megatron_ext import plan
from megatron_ext.engine.building import load_scorer
from megatron_ext.generation import sampler
from megatron_ext.generation.preparing import plan_generation
from megatron_ext.job.job import prepare_job
from megatron_ext.models.blocks.base import CacheSize
from megatron_ext.options.job import JobOptions
from megatron_ext.parallel.groups import joined_groups
from megatron_ext.parallel.hardware import Cuda
from megatron_ext.parallel.launch.ranks import run_ranks
from megatron_ext.planning.activations import rank_peaks
from megatron_ext.planning.cache import CacheCost, working_bytes
from megatron_ext.planning.loads import Load
from megatron_ext.training.kernel_choice import select_kernels
from megatron_ext.util.errors import InputError
from tests import pretend_gpu, tiny, traces
from tests.conftest import ON_CUDA, slow_unless
from tests.planning.cases import config

SEVEN_B = config("qwen2_5/7B")
TOKEN_BYTES = 28 * 2 * 4 * 128 * 2  # its layers, keys and values, KV heads, their width, and bf16
JUDGED = {"task": "sft", "model": SEVEN_B, "lora_rank": 16, "reward": "exact_match", "eval_split": 0.1}
JUDGED |= {"gpus": 1, "max_length": 1024, "recompute": True}
LAYOUTS = {
    "TP2": ({"tp": 2, "pp": 1, "cp": 1}, ["qwen2", "9 heads", "qwen3.5"]),
    "PP2": ({"tp": 1, "pp": 2, "cp": 1}, ["gemma3", "qwen3.5"]),
    "virtual stages": ({"tp": 1, "pp": 2, "cp": 1, "virtual_stages": 2}, ["qwen2"]),
    "CP2": ({"tp": 1, "pp": 1, "cp": 2}, ["9 heads", "qwen3.5"]),
}


def measuring_rank(jobs, folder, rank):
    """Answer each job's prompts, and write the size and the allocated bytes of each cache."""
    found = []

    class Measured(sampler.Passes):
        def __init__(self, model, size, *rest):
            super().__init__(model, size, *rest)
            tensors = [tensor for of_layer in self.caches.values() for tensor in of_layer]
            found.append((model.groups.pp.rank(), size, sum(tensor.nbytes for tensor in tensors)))

    sampler.Passes = Measured
    first, _ = jobs[0]
    with joined_groups(rank, first.layout, first.hardware, {}, 1) as groups:
        for job, prompts in jobs:
            select_kernels(job, groups)
            scorer = load_scorer(job, job.policy, groups)
            list(sampler.Sampler(scorer, job.options.sampling, 0, ()).sample(prompts, range(len(prompts))))
    (folder / str(rank.number)).write_bytes(pickle.dumps(found))


@ON_CUDA
@pytest.mark.parametrize("name", slow_unless(LAYOUTS, "TP2"))
def test_the_planned_cache_is_the_one_that_ranks_allocate(job, tmp_path, monkeypatch, name):
    pretend_gpu.use(monkeypatch, page_size=Cuda.page_size)
    layout, families = LAYOUTS[name]
    asked = {"sample_prompts": ["Hello", "Why? " * 60, "And?"], "max_new_tokens": 2, "dtype": "bf16"}
    options = [job("sft", family, **layout, **asked) for family in families]
    prepared = [prepare_job(JobOptions.parse(each)) for each in options]
    jobs = [(each, plan_generation(each).samples.parts[0]) for each in prepared]
    run_ranks(f"{__name__}:measuring_rank", lambda: (2, (jobs, tmp_path)), 120, layout["tp"])
    by_rank = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(2)]
    for each, measured in zip(options, zip(*by_rank, strict=True), strict=True):
        cache = plan(**each).recommended.generation.cache
        assert {size for _, size, _ in measured} == {cache.size}
        for pp_rank, parts in enumerate(cache.ranks):
            assert parts["cache"] == max(size for stage, _, size in measured if stage == pp_rank) > 0


def test_with_data_the_cache_is_sized_by_the_validation_prompts(tiny_model, tiny_data, tmp_path):
    turns = [[{"role": "user", "content": "q" * n}, {"role": "assistant", "content": "a"}] for n in (5, 300)]
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"messages": each} for each in turns])
    options = {"task": "sft", "model": tiny_model("qwen2"), "data": tiny_data("sft"), "eval_data": held_out}
    options |= {"gpus": 1, "global_batch_size": 8}
    assert "generation" not in plan(**options).recommended.phases
    sampling = {"temperature": 1.0, "answers": 3, "max_new_tokens": 7}
    record = plan(**options, **sampling, reward="exact_match").as_json()["recommended"]
    prompt = tiny.tokenizer().apply_chat_template(turns[1][:1], add_generation_prompt=True)["input_ids"]
    assert (record["cache_sequences"], record["longest_sequence"]) == (6, len(prompt) + 7)


def test_the_cache_takes_what_the_answers_need_or_what_is_free():
    roomy = plan(**JUDGED)
    record = roomy.as_json()["recommended"]
    assert (record["cache_sequences"], record["longest_sequence"]) == (256, 2048)
    assert record["cache_tokens"] == 256 * (2048 + 256)  # an answer may begin in the middle of a page
    parts = record["generation_gb"]
    assert parts["cache"] * 1e9 == pytest.approx((record["cache_tokens"] + 256) * TOKEN_BYTES)
    assert all(parts[part] == record["step_gb"][part] for part in ("weights", "gradients", "optimizer"))
    assert record["peak_gb"] == record["phases_gb"]["generation"] == pytest.approx(sum(parts.values()))
    assert "holds 589,824 tokens, of up to 256 sequences" in str(roomy)

    tight = plan(**JUDGED, gpu_memory=24).as_json()
    unused = tight["usable_gb"] - tight["recommended"]["phases_gb"]["generation"]
    assert 0 <= unused * 1e9 < 256 * TOKEN_BYTES
    assert plan(**JUDGED, cache_tokens=5000).as_json()["recommended"]["cache_tokens"] == 5120
    with pytest.raises(InputError, match=r"--cache-tokens is 1,000, .* can have 2,048 tokens"):
        plan(**JUDGED, cache_tokens=1000)


def test_a_layout_fits_only_if_its_cache_holds_the_longest_sequence():
    options = JUDGED | {"max_new_tokens": 30_000, "micro_batch_tokens": 1024}
    least = (256 + 31_232) * TOKEN_BYTES / 1e9  # the spare page, and 31,024 tokens in whole pages
    parts = plan(**options).as_json()["recommended"]["generation_gb"]
    enough = (sum(parts.values()) - parts["cache"] + least) / 0.9
    assert plan(**options, gpu_memory=enough + 1e-3).as_json()["recommended"]["cache_tokens"] == 31_232
    short = plan(**options, gpu_memory=enough - 1e-3)
    assert short.command is None and "31,024 tokens in the cache" in short.obstacle
    assert plan(**options | {"max_new_tokens": 100}, gpu_memory=enough - 1e-3).command


def test_recurrent_states_leave_room_for_the_longest_sequence():
    cost = CacheCost(token=10, sequence=300)
    least = CacheSize(9, 16, 2)
    for room in range(cost.total(least), 20_000, 37):
        fitted = cost.fitted(CacheSize(80, 16, 20), least, room)
        assert fitted.pages >= least.pages and fitted.slots >= least.slots and cost.total(fitted) <= room


def test_a_reward_model_counts_beside_the_policy(tmp_path):
    settings = json.loads((SEVEN_B / "config.json").read_text())
    settings |= {"architectures": ["Qwen2ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    options = JUDGED | {"reward": str(tmp_path), "gpu_memory": 32}
    alone = plan(**options)
    assert alone.command is None and "the reward model and the policy need" in alone.obstacle
    assert 15.2 + 14.1 < alone.estimates[0].phases["rewards"] / 1e9 < 32  # the two models' weights
    record = plan(**options | {"gpus": 2, "tp": 1, "pp": 1}).as_json()["recommended"]
    assert record["reward_layout"]["dp"] == 1 and 15.2 + 7 < record["phases_gb"]["rewards"] < 0.9 * 32


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen2_5/7B", {}),
        ("qwen2_5/7B", {"quantize": "nf4", "gpus": 4, "tp": 4}),
        ("qwen3/30B-A3B", {"quantize": "nf4"}),
        ("qwen3/30B-A3B", {"gpus": 4, "cp": 2, "ep": 4}),
    ],
)
def test_working_memory_covers_a_forward_pass(model, options):
    """The estimate of a scoring pass, which other tests hold to the trace, stands for a prefill."""
    candidate = traces.planned(model=config(model), lora_rank=16, max_length=1024, **options)
    for tokens in (1024, 8192):
        (forward,) = rank_peaks(candidate, Load(tokens, 1, longest=tokens), False, trains=False)
        working = working_bytes(candidate.work.model, candidate.layout, tokens, 1, 2)
        assert forward.total <= working <= 2.5 * forward.total
