"""From a JSON file to a Hugging Face model through the CUDA branch."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from megatron_ext import train
from tests import oracles, ranks, tiny
from tests.conftest import SHARED, read_metrics

pytestmark = pytest.mark.usefixtures("gpu")

FILES = {"sft": "alpaca_en_demo.json", "dpo": "dpo_en_demo.json"}
TUNINGS = {"full": {"lr": 2e-5}, "LoRA": {"lora_rank": 16, "lr": 2e-4}}


def assert_trains_and_exports(options, folder):
    """Every step sees the same rows, so the loss must fall."""
    output = train(**options, dtype="bf16", steps=3, nproc=1, threads=1, save_every=0, output=folder / "run")
    losses = [step["loss"] for step in read_metrics(output)]
    print(losses)
    assert losses[2] < losses[0]
    if options["task"] == "dpo":
        assert losses[0] == pytest.approx(math.log(2), abs=1e-3)
    before, after = oracles.load(options["model"]).state_dict(), oracles.load(output / "model").state_dict()
    assert all(tensor.isfinite().all() for tensor in after.values())
    name = "model.layers.0.mlp.down_proj.weight"
    assert 0 < (after[name] - before[name].bfloat16()).norm() < 0.1 * before[name].norm()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.skipif(not (SHARED / "real-data").exists(), reason="needs ../shared/real-data")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("task", FILES)
def test_smollm2_on_real_data(smollm2_name, fork_server, tmp_path, task, tuning):
    """The file's two shortest rows, as they stand in it."""
    rows = sorted(json.loads((SHARED / "real-data" / FILES[task]).read_text()), key=lambda row: len(str(row)))
    (data := tmp_path / FILES[task]).write_text(json.dumps(rows[:2]))
    options = {"task": task, "model": smollm2_name, "data": data}
    assert_trains_and_exports(options | TUNINGS[tuning], tmp_path)


@pytest.fixture(scope="module")
def random_qwen(tmp_path_factory):
    """Qwen2.5-0.5B on a GPU. The pretend one gets two of its layers and a small vocabulary."""
    folder = tmp_path_factory.mktemp("qwen")
    small = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "vocab_size": 512}
    settings = {"eos_token_id": tiny.tokenizer().eos_token_id, "bos_token_id": None}
    config = transformers.AutoConfig.from_pretrained(
        Path(__file__).parents[2] / "examples/qwen2_5/configs/0.5B",
        **settings | ({} if torch.cuda.is_available() else small),
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("task", FILES)
def test_random_qwen(random_qwen, tiny_data, fork_server, tmp_path, task, tuning):
    if not torch.cuda.is_available() and (task, tuning) != ("dpo", "LoRA"):
        pytest.skip("without a GPU, one case rehearses these")
    options = {"task": task, "model": random_qwen, "data": tiny_data(task, 8)}
    assert_trains_and_exports(options | TUNINGS[tuning], tmp_path)


@pytest.mark.slow
def test_replicas_share_the_reading_of_a_checkpoint_and_the_export(job, tmp_path, monkeypatch):
    if 0 < torch.cuda.device_count() < 4:
        pytest.skip("needs four GPUs")
    options = job(pp=2, nproc=4, dtype="bf16", steps=1, global_batch_size=4, output=tmp_path / "run")
    trained = oracles.weights(train(**options) / "model")
    shutil.rmtree(tmp_path / "run" / "model")
    ranks.plant(monkeypatch, "small_files", size=30_000, folder=str(tmp_path))
    found = oracles.weights(train(**options, resume=True) / "model")
    assert {path.suffix for path in tmp_path.glob("model-*")} == {".0", ".1", ".2", ".3"}
    assert found.keys() == trained.keys()
    assert all(torch.equal(found[name], trained[name]) for name in trained)
