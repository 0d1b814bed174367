"""Bad input ends with status 2 and a message, before any rank starts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_ext.cli.main import main
from megatron_ext.options import flags
from tests import tiny


@pytest.fixture
def refusal(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megatron_ext.parallel.launch._launch", lambda *_: pytest.fail("ranks were started"))

    def message(*first, **options):
        assert main(["train", *first, *flags(job(**{"output": tmp_path / "run"} | options))]) == 2
        return capsys.readouterr().err

    return message


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tp": 4}, "--tp 4 cannot split the model's 2 KV heads; use one of [1, 2]"),
        ({"pp": 6}, "only 5 layers"),
        ({"pp": 3, "virtual_stages": 2}, "only 5 layers"),
        ({"tp": 2, "nproc": 3}, "multiple of 2 ranks, not 3"),
        ({"nproc": 2, "micro_batch_size": 5}, "raise it to 10"),
        ({"pp": 2, "pipeline_cuts": [5]}, "--pipeline-cuts 5"),
        ({"tp": 0}, "--tp '0'"),
        ({"lr": "nan"}, "--lr 'nan'"),
        ({"beta": 0.2}, "--beta has no effect with --task sft"),
        ({"task": "dpo", "loss": "ipo", "label_smoothing": 0.1}, "--label-smoothing has no effect"),
        ({"sequence_parallel": True}, "--sequence-parallel has no effect"),
        ({"lora_alpha": 8}, "--lora-alpha has no effect without --lora-rank"),
        ({"steps": 2, "epochs": 2}, "--epochs has no effect"),
        ({"lora_rank": 2, "lora_targets": ["query"]}, "'query' matches no linear layer"),
        ({"lora_rank": 33, "lora_init": "pissa"}, "above the 32 singular values"),
        ({"transformer_engine": True}, "Transformer Engine"),
        ({"optimizer": "apex"}, "Apex"),
        ({"model": "./nowhere"}, "neither a folder nor a hub name"),
        ({"output": "/dev/null/run"}, "not a folder that can be written"),
    ],
)
def test_options(refusal, options, expected):
    assert expected in refusal(**options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("warmup: 3", "did you mean 'warmup_steps'"), ("a: 1\n b: [", "run.yaml:2"), ("- 1", "`name: value`")],
)
def test_yaml(refusal, tmp_path, text, expected):
    (tmp_path / "run.yaml").write_text(text)
    assert expected in refusal(str(tmp_path / "run.yaml"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "qwen2_moe"}, "model_type 'qwen2_moe' is not supported"),
        (
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None},
            "sliding-window",
        ),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "'dynamic'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"intermediate_size": 96}, "has shape [88, 64], not [96, 64]"),
        ({"num_hidden_layers": 4, "layer_types": None}, "which the model would not use"),
        ({"num_hidden_layers": 6, "layer_types": None}, "lacks model.layers.5"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"hidden_size": "big"}, "not a valid qwen2 config"),
    ],
)
def test_config(refusal, model, change, expected):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert expected in refusal(model=model)


def test_damaged_weights(refusal, model):
    path = model / "model.safetensors"
    save_file(load_file(path) | {"score.weight": torch.zeros(2)}, path)
    assert "holds score.weight" in refusal(model=model)
    path.write_bytes(path.read_bytes()[:-100])
    assert "model.safetensors is missing or damaged" in refusal(model=model)


def test_a_token_beyond_the_embedding(refusal, tmp_path):
    assert "only 300 rows" in refusal(
        model=tiny.write_model(tmp_path / "small", vocab_size=300, eos_token_id=0)
    )


def test_an_empty_dataset(refusal, tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")
    assert "empty.jsonl" in refusal(data=tmp_path / "empty.jsonl")


def test_an_output_folder_in_use_is_left_alone(refusal, model, tmp_path):
    assert "holds model, which a run would replace" in refusal(output=tmp_path, resume=True)
    (tmp_path / "run.json").write_text("{}")
    assert "already holds a run; add --resume" in refusal(output=tmp_path)
    assert "finished run with no checkpoint" in refusal(output=tmp_path, resume=True)
    assert (model / "model.safetensors").exists()


def test_gpus_that_cuda_cannot_open_do_not_become_cpu_ranks(refusal, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "shows 8 GPU(s), but torch's CUDA" in refusal(nproc=None)
