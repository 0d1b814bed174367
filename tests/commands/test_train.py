"""Test `train`, from a data file to a Hugging Face model."""

import ctypes
import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_ext import RunError, train, verify
from megatron_ext.cli.main import main
from megatron_ext.options.base import flags
from tests import oracles, ranks, tiny
from tests.conftest import ON_CPU, SHARED, read_metrics
from tests.training.helpers import assert_gives_trainers_log_probs


def test_dpo_follows_a_hand_written_loop_with_a_live_reference(job, tmp_path):
    options = job(
        "dpo", tp=2, pp=2, steps=10, global_batch_size=19, lr=5e-4, lr_schedule="constant", weight_decay=0
    )
    steps = read_metrics(train(**options, output=tmp_path / "run"))
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert steps[0]["chosen_reward"] == steps[0]["rejected_reward"] == pytest.approx(0, abs=1e-6)
    assert steps[-1]["loss"] < 0.2

    folder, data = options["model"], options["data"]
    model, reference = oracles.load(folder), oracles.pair_sums(oracles.load(folder), folder, data).detach()
    adamw = torch.optim.AdamW(model.parameters(), lr=5e-4, betas=(0.9, 0.95), weight_decay=0)
    for step in steps:
        sums = oracles.pair_sums(model, folder, data)
        chosen, rejected = (0.1 * (sums - reference)).unbind(1)
        loss = -F.logsigmoid(chosen - rejected).mean()
        adamw.zero_grad()
        loss.backward()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert step["grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-4
        )
        assert step["margin"] == pytest.approx((chosen - rejected).mean().item(), abs=1e-4)
        assert step["accuracy"] == pytest.approx(((chosen - rejected).sign().mean().item() + 1) / 2)
        assert [step["chosen_log_prob"], step["rejected_log_prob"]] == pytest.approx(
            sums.mean(0).tolist(), rel=1e-4
        )
        adamw.step()


@pytest.mark.parametrize("family", ["qwen2", "qwen2-tied"])
def test_the_export_gives_the_trainers_log_probs(job, tiny_data, tmp_path, family):
    options = job("dpo", family, tp=2, pp=2, virtual_stages=2, eval_data=tiny_data("dpo", 11, 1))
    output = train(**options, output=tmp_path / "run")
    assert_gives_trainers_log_probs(
        oracles.load(output / "model"), oracles.load(options["model"]), options, output
    )


def test_a_base_model_learns_to_stop(job, tmp_path):
    prompt, data = [{"role": "user", "content": "the lamp"}], tmp_path / "one.jsonl"
    data.write_text(json.dumps({"messages": [*prompt, {"role": "assistant", "content": "copper river"}]}))
    folder = train(**job(data=data, steps=25, lr=3e-3), output=tmp_path / "run") / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    answer = oracles.load(folder).generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "copper river<|im_end|>"


def test_a_packed_row_has_the_loss_that_it_has_alone(job, tmp_path):
    row, losses = json.dumps(next(tiny.rows("sft", 1, seed=3))) + "\n", []
    for copies in (1, 5):
        (data := tmp_path / f"{copies}.jsonl").write_text(row * copies)
        output = train(
            **job(data=data, pp=3, micro_batch_size=5, save_every=0), output=tmp_path / str(copies)
        )
        losses.append([read_metrics(output)[0][name] for name in ("loss", "grad_norm")])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_both_forms_train_the_same_tokens_when_padding_is_the_end_token(job, tmp_path):
    options = job(steps=1, global_batch_size=19, micro_batch_size=4, save_every=0)
    options["model"] = tiny.write_model(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"], pad_token="<|im_end|>")
    tokenizer.eos_token = tokenizer.pad_token
    tokenizer.save_pretrained(options["model"])
    turns = [turn for row in tiny.rows("sft", 19) for turn in row["messages"] if turn["role"] == "assistant"]
    expected = sum(len(tokenizer.encode(turn["content"] + "<|im_end|>")) for turn in turns)
    packed, stacked = (
        read_metrics(train(**options, batch_form=form, output=tmp_path / form))[0]
        for form in ("packed", "stacked")
    )
    assert packed["trained_tokens"] == stacked["trained_tokens"] == expected
    assert packed["loss"] == pytest.approx(stacked["loss"], rel=1e-5)


def test_reference_scores_are_made_only_when_needed(job, tiny_model, tmp_path, capfd):
    from safetensors.numpy import load_file

    def scored(name, **changes):
        # The same microbatches in every run, since a library may round a row by how many it is given.
        options = job("dpo", save_every=0, micro_batch_size=2, **{"steps": 1} | changes)
        output = train(**options, output=tmp_path / name)
        assert read_metrics(output)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
        (table,) = (output / "reference").iterdir()
        return table, len(load_file(table)["pairs"])

    first, count = scored("first")
    assert count == 8
    (stored,) = (tmp_path / "cache" / "reference").iterdir()
    written = stored.stat().st_mtime_ns
    assert scored("sweep", beta=0.5, pp=2)[0].name == first.name
    assert stored.stat().st_mtime_ns == written
    assert scored("longer", steps=2)[1] == 16
    assert scored("other model", model=tiny_model("qwen3"))[0].name != first.name
    assert scored("other dtype", dtype="bf16")[0].name != first.name
    stored.write_bytes(b"damaged")
    assert scored("damaged")[1] == 8


def test_verify_fails_on_a_planted_gradient(job, monkeypatch, capsys):
    assert main(["verify", *flags(job(tp=2))]) == 0
    assert "PASS" in capsys.readouterr().out
    ranks.plant(monkeypatch, "wrong_gradient")
    assert main(["verify", *flags(job(tp=2))]) == 1
    failures = [line.split() for line in capsys.readouterr().out.splitlines() if "FAIL " in line]
    assert ["gradients", "1.0e-02", "1.0e-04", "FAIL", "model.layers.3.input_layernorm.weight"] in failures


def test_half_precision_is_held_to_twice_transformers_own_error(job, monkeypatch):
    ranks.plant(monkeypatch, "wrong_gradient", factor=1.1)
    found = {row.quantity: row for row in verify(**job(dtype="bf16", lr=1e-4)).comparisons}
    assert found["gradients"].where == "model.layers.3.input_layernorm.weight"
    assert 0.01 < found["gradients"].limit < 0.07 < found["gradients"].error
    assert found["loss"].passed


@pytest.mark.parity
@pytest.mark.parametrize(
    ("change", "lora"), [("tests.models.plants:stock_linears", {"lora_rank": 4}), ("small_tiles", {})]
)
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_parity_with_foreign_linear_layers_and_long_answers(
    job, monkeypatch, change, lora, sequence_parallel
):
    ranks.plant(monkeypatch, change)
    verdict = verify(
        **job("dpo", "qwen2-tied", tp=2, sequence_parallel=sequence_parallel, loss="ipo", **lora)
    )
    assert verdict.passed, str(verdict)


def test_a_non_finite_loss_names_its_row_and_updates_nothing(job, tmp_path, monkeypatch):
    options = job(pp=2, nproc=4, shuffle=False)
    ranks.plant(monkeypatch, "poisoned_token", token=tiny.tokenizer().convert_tokens_to_ids("Z"))
    lines = options["data"].read_text().splitlines()
    lines[10] = lines[10].replace('"content": "', '"content": "Z')
    (data := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    with pytest.raises(RunError, match=r"^step 2: the loss is not finite. Its rows: \S*rows.jsonl:11\. "):
        train(**options | {"data": data}, output=tmp_path / "run")
    assert [step["step"] for step in read_metrics(tmp_path / "run")] == [1]
    assert (tmp_path / "run" / "checkpoints" / "iter_0000001").is_dir()
    assert (tmp_path / "run" / "report.html").exists()


def test_outputs_of_a_run(job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    attack = "<script>alert(1)</script>"
    (data := tmp_path / "<b>&rows.jsonl").write_text(job("dpo")["data"].read_text())
    (config := tmp_path / "run.yaml").write_text("epochs: 5\nlr: 1e-4\neval-split: 0.2\nprofile: true\n")
    options = job("dpo", data=data, steps=3, output=tmp_path / "run", sample_prompts=attack)
    del options["lr"]
    assert main(["train", str(config), *flags(options)]) == 0

    steps = read_metrics(tmp_path / "run")
    assert [(step["step"], "eval_loss" in step) for step in steps] == [(1, False), (2, True), (3, True)]
    assert steps[0]["lr"] == 1e-4
    assert all(
        step[name] > 0
        for step in steps
        for name in ("tokens", "seconds", "tokens_per_second", "mfu", "peak_memory_mb")
    )
    logged = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([step["loss"] for step in steps])
    trace = json.loads((tmp_path / "run" / "profile" / "rank0.json").read_text())
    assert any("Attention" in event.get("name", "") for event in trace["traceEvents"])
    page = (tmp_path / "run" / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "&lt;b&gt;&amp;rows.jsonl" in page
    assert not any(text in page for text in ("<script", "<b>", "http://", "https://"))
    assert page.count("<svg") == 11


def test_weights_and_biases(job, tmp_path, monkeypatch):
    pytest.importorskip("wandb", reason="needs the wandb extra")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    output = train(**job(wandb="tests", steps=2), output=tmp_path / "run")
    (log,) = output.glob("wandb/offline-run-*/*.wandb")
    assert b"tokens_per_second" in log.read_bytes()

    def run_id():
        return json.loads((output / "run.json").read_text())["id"]

    first = run_id()
    assert log.stem.endswith(first)
    train(**job(steps=3), output=output, resume=True)
    assert run_id() == first
    shutil.rmtree(output)
    train(**job(steps=1), output=output, resume=True)
    assert run_id() != first


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "pai-shards").exists(), reason="needs ../shared/pai-shards")
def test_a_separator_shard_of_pai_trains_with_parity(job, smollm2_name, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2_name)
    model = tiny.write_model(
        tmp_path / "model", "llama3", vocab_size=len(tokenizer), num_hidden_layers=2, eos_token_id=2
    )
    tokenizer.save_pretrained(model)
    options = job(
        model=model,
        data=SHARED / "pai-shards" / "sep_text_document",
        tp=2,
        pp=2,
        micro_batch_size=2,
        global_batch_size=4,
    )
    verdict = verify(**options)
    assert verdict.passed, str(verdict)
    assert len(read_metrics(train(**options, output=tmp_path / "run", save_every=0))) == 3


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33 or later")
def test_a_long_run_leaks_neither_memory_nor_files(job, tmp_path, monkeypatch):
    ranks.plant(monkeypatch, "watch_resources", folder=str(tmp_path), every=100)
    model = tiny.write_model(tmp_path / "model", num_hidden_layers=2)
    options = job(
        "dpo",
        model=model,
        pp=2,
        steps=2000,
        global_batch_size=2,
        save_every=50,
        eval_split=0.1,
        eval_every=50,
    )
    train(**options, output=tmp_path / "run")
    for rank in (0, 1):
        log = [json.loads(line) for line in (tmp_path / f"{rank}.jsonl").read_text().splitlines()]
        assert len(log) == 20
        # By step 1,000 torch's ring of the last 2,000 collectives is full.
        assert log[-1]["heap"] - log[9]["heap"] < 1000 * 250
        assert log[-1]["rss"] - log[9]["rss"] < 1000 * 2500
        assert log[-1]["objects"] - log[2]["objects"] < 1000  # one a step would show
        assert (log[-1]["files"], log[-1]["threads"]) == (log[4]["files"], log[4]["threads"])


def test_help_and_import_load_nothing_heavy():
    script = (
        "import contextlib, sys\n"
        "from megatron_ext.cli.main import COMMANDS, main\n"
        "for command in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([command, '--help'])\n"
        "sys.exit(sorted({'torch', 'transformers', 'megatron'} & set(sys.modules)) or None)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--sequence-parallel" in done.stdout


@pytest.mark.slow
@ON_CPU
def test_a_cpu_rank_does_not_grow_with_the_shapes_that_it_has_seen(job, tiny_data, tmp_path):
    """Where oneDNN does the matmuls, its caches would otherwise grow by 400 MB over these steps."""
    options = job(data=tiny_data("sft", 300), global_batch_size=3, steps=100, save_every=0)
    peaks = [step["peak_memory_mb"] for step in read_metrics(train(**options, output=tmp_path / "run"))]
    assert peaks[-1] - peaks[19] < 50
