"""Shards from Pai-Megatron-Patch and Megatron-LM, and the scripts that take Pai's arguments."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron_ext import InputError, preprocess
from tests.data.helpers import ROOT, as_json, read, shared, targets, write_megatron

SFT_LAYOUTS = ["sep_plus1", "sep", "sep_packed", "concat", "concat_packed"]
SFT_LAYOUTS += ["marked_labels", "marked", "marked_packed"]
SFT_SCRIPT = ROOT / "toolkits/sft_data_preprocessing/run_build_idxmap_sft_dataset.sh"
TEXT_SCRIPT = ROOT / "toolkits/pretrain_data_preprocessing/run_make_pretraining_dataset_megatron.sh"
EOS, SEP, PAD, NO = 0, 3, 4, -100
ROW = 24  # Pai's sequence length
# Prompts and answers. An answer ends with its end-of-turn token; that of the last does not fit in a row.
SAMPLES = [([10, 11, 12], [20, 21, EOS]), ([13], [22, EOS]), ([14, 15, EOS, 16], [23, 24, 25, 26, EOS])]
SAMPLES += [([17, 18], [*range(30, 60), EOS])]


def stored_sample(layout, prompt, answer, length):
    """Its ids, and the number of them that are context."""
    context = [SEP, *prompt, SEP] if layout.startswith("sep") else prompt
    return [*context, *answer][:length], len(context)


def pai_row(layout, samples, length):
    """One row, as the version of Pai that wrote this layout would store it."""
    inputs, labels = [], []
    for ids, context in samples:
        shifted = [NO] * (context - 1) + ids[context:] + [NO]
        if layout == "marked_labels":
            shifted[-2] = -1 - ids[-1]
        inputs += [*ids[:-1], -1 - ids[-1]] if layout.startswith("marked") else ids
        labels += shifted
    padding = length - len(inputs)
    inputs += [PAD] * padding
    return inputs if layout.startswith("sep") else inputs + labels + [NO] * padding


def write_layout(folder, layout):
    """Shards of `SAMPLES` under Pai's name, and the samples that they must give."""
    length = ROW + (layout == "sep_plus1")
    samples = [stored_sample(layout, prompt, answer, length) for prompt, answer in SAMPLES]
    packs = [samples[:2], samples[2:3], samples[3:]] if "packed" in layout else [[own] for own in samples]
    write_megatron(folder / f"{layout}_text_document", [pai_row(layout, pack, length) for pack in packs])
    wanted = [{"input_ids": ids, "labels": [NO] * context + ids[context:]} for ids, context in samples]
    return folder / layout, wanted


@pytest.mark.parametrize("layout", SFT_LAYOUTS)
def test_every_layout_is_detected_and_unpacked(tmp_path, layout):
    prefix, wanted = write_layout(tmp_path, layout)
    assert read(prefix) == wanted


@pytest.mark.parametrize("layout", ["sep_packed", "marked_packed"])
@pytest.mark.parametrize("max_length", [4, 4096])
def test_training_cuts_unpacked_samples(prepare, tmp_path, layout, max_length):
    prefix, wanted = write_layout(tmp_path, layout)
    data = prepare(prefix, max_length=max_length)
    cut = [{key: ids[:max_length] for key, ids in row.items()} for row in wanted]
    assert list(map(as_json, data.train)) == [row for row in cut if targets(row)]
    assert data.stop_token_ids == (EOS,)


def test_documents_are_read_in_place_as_windows(prepare, tmp_path):
    documents = [[10, 11, 12, EOS], [13, EOS], [14, 15, 16, 17, EOS]]
    prefix = write_megatron(tmp_path / "text_text_document", documents, np.uint16)
    assert [row["input_ids"] for row in read(prefix)] == documents
    windows = prepare(prefix, "pretrain", max_length=5).train
    assert [window.ids.tolist() for window in windows] == [[10, 11, 12, EOS, 13], [EOS, 14, 15, 16, 17]]


# The next three read shards that Pai's own scripts wrote, where those are at hand.
@pytest.fixture
def expected():
    return json.loads((shared("pai-shards") / "expected.json").read_bytes())


def pai_prefix(name):
    return shared("pai-shards") / f"{name}_text_document"


@pytest.mark.parametrize("name", SFT_LAYOUTS)
def test_every_layout_gives_its_corrected_targets(cli, expected, name):
    result = cli("inspect", pai_prefix(name), "--json")
    wanted = [sample for sample in expected["layouts"][name]["samples"] if sample["target_ids"]]
    for found, sample in zip(result.rows, wanted, strict=True):
        ids = sample.get("corrected_target_ids", sample["target_ids"])
        first = 1 + sample.get("corrected_first_target_position", sample["first_target_position"])
        assert found["input_ids"][:128] == sample["input_ids"]
        assert found["labels"] == [NO] * first + ids


def test_pretraining_shards(cli, expected, prepare):
    documents = expected["pretrain"]["documents"]
    assert [row["input_ids"] for row in cli("inspect", pai_prefix("pretrain"), "--json").rows] == documents
    windows = prepare(pai_prefix("pretrain"), "pretrain", max_length=50).train
    stream = np.concatenate(documents)
    assert [window.ids.tolist() for window in windows] == stream[: len(stream) // 50 * 50].reshape(
        -1, 50
    ).tolist()


@pytest.mark.parametrize("name", ["sep_packed", "marked_packed"])
@pytest.mark.parametrize("max_length", [37, 4096])
def test_training_reads_them_at_any_length(prepare, smollm, name, max_length):
    data = prepare(shared("pai-shards") / name, model=smollm.folder, max_length=max_length)
    whole = [{key: ids[:max_length] for key, ids in row.items()} for row in read(pai_prefix(name))]
    assert list(map(as_json, data.train)) == [row for row in whole if targets(row)]
    assert data.stop_token_ids == (2,)


@pytest.mark.parametrize(
    ("rows", "options", "wanted"),
    [
        # Answers start at a different place in each row; the third has no second separator.
        (
            [[SEP, 9, SEP, 8, EOS, PAD, PAD], [SEP, 9, 9, 9, SEP, 7, EOS], [SEP, *[9] * 6]],
            {},
            [[8, EOS], [7, EOS]],
        ),
        ([[SEP, 9, SEP, 8, EOS, SEP, 9, SEP, 7, EOS, PAD, PAD]], {}, [[8, EOS], [7, EOS]]),
        ([[SEP, 9, SEP, 8, EOS, EOS, EOS], [SEP, 9, SEP, 7, 7, EOS, EOS]], {}, [[8, EOS], [7, 7, EOS]]),
        ([[SEP, 9, SEP, 8, 9, 8, 8], [SEP, 9, 9, SEP, 8, 9, EOS]], {}, [[8, 9, 8, 8], [8, 9, EOS]]),
        ([[9, SEP, 8, EOS], [9, 9, SEP, 7, SEP, 9, SEP, 6], [9]], {"sep_token": SEP}, [[8, EOS], [7, 6]]),
        # The marker turns a last token of 99 into -100, in the labels too.
        ([[9, 8, NO, PAD, 8, NO, NO, NO], [9, 8, -8, PAD, 8, -8, NO, NO]], {}, [[8, 99], [8, 7]]),
        # Documents that open with a beginning-of-text token are not separator rows.
        ([[5, 9, 5, 8], [5, 9, 5, 8, 7]], {}, [[5, 9, 5, 8], [5, 9, 5, 8, 7]]),
        ([[5, 9, 5, 8], [5, 9, 5, 7]], {"shard_layout": "text"}, [[5, 9, 5, 8], [5, 9, 5, 7]]),
    ],
)
def test_unusual_rows(tmp_path, rows, options, wanted):
    assert list(map(targets, read(write_megatron(tmp_path / "pai", rows), **options))) == wanted


def test_labels_that_wrapped_around_in_uint16(tmp_path):
    prefix = write_megatron(tmp_path / "pai", [[9, 8, 7, PAD, NO, 7, NO, NO]], np.uint16)
    assert read(prefix) == [{"input_ids": [9, 8, 7], "labels": [NO, NO, 7]}]


def test_wrong_layout_task_or_ids_are_refused(tmp_path, prepare):
    labelled = write_megatron(tmp_path / "labelled", [[9, 800, 800, NO]])
    with pytest.raises(InputError, match=r"labelled:1: the row's labels are not its next tokens"):
        read(write_megatron(tmp_path / "mislabelled", [[9, 8, 7, NO]]))
    with pytest.raises(InputError, match=r"negative ids.*--shard-layout"):
        read(labelled, shard_layout="sep")
    with pytest.raises(InputError, match="negative ids"):
        prepare(labelled, "pretrain", shard_layout="text")
    with pytest.raises(InputError, match="holds sft data, and --task is dpo"):
        prepare(labelled, "dpo")
    for prefix, task in ((labelled, "sft"), (write_megatron(tmp_path / "text", [[9, 800]]), "pretrain")):
        with pytest.raises(InputError, match=r"token id 800.*only 800 rows"):
            prepare(prefix, task, embedding_rows=800)


def test_preprocess_rewrites_pai_shards_and_never_overwrites_them(small, tmp_path):
    prefix = write_megatron(tmp_path / "pai", [[SEP, 9, SEP, 8, EOS, PAD, PAD]])
    preprocess(prefix, task="sft", tokenizer=small.folder, output=tmp_path / "ours")
    assert read(tmp_path / "ours") == read(prefix)
    with pytest.raises(InputError, match="is not from preprocess"):
        preprocess(prefix, task="sft", tokenizer=small.folder, output=prefix)


@pytest.fixture
def script(cli, tmp_path):
    """Runs a script with a `megatron-ext` that records its arguments, then runs those in this process."""
    recorder = tmp_path / "bin/megatron-ext"
    recorder.parent.mkdir()
    recorder.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"; echo\n")
    recorder.chmod(0o755)

    def run(*command):
        environment = os.environ | {"PATH": f"{recorder.parent}{os.pathsep}{os.environ['PATH']}"}
        calls = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
        return [cli(*call.split("\0")[:-1]).status for call in calls.splitlines()]

    return run


def test_sft_script_gives_pai_tokens_and_targets(script, smollm, tmp_path):
    source, output = shared("pai-shards") / "input.jsonl", tmp_path / "my data"
    assert script(SFT_SCRIPT, source, "Qwen2Tokenizer", "128", output, smollm.folder, "true") == [0]
    assert read(f"{output}_text_document") == read(pai_prefix("marked"))


def test_pretraining_script_gives_pai_tokens(script, smollm, tmp_path):
    source = shared("pai-shards") / "input_text.jsonl"
    assert script(TEXT_SCRIPT, source, "Qwen2Tokenizer", "text", tmp_path, smollm.folder) == [0]
    written = tmp_path / "mmap_qwen2_datasets_text_document.bin"
    assert written.read_bytes() == Path(f"{pai_prefix('pretrain')}.bin").read_bytes()


def test_pretraining_script_writes_each_key(script, small, tmp_path):
    (source := tmp_path / "rows.jsonl").write_text('{"title": "a", "body": "b"}')
    assert script(TEXT_SCRIPT, source, "X", "title body", tmp_path, small.folder, "n", "--workers", "1") == [
        0,
        0,
    ]
    assert small.tokenizer.decode(read(tmp_path / "n_body_document")[0]["input_ids"]) == "b<|endoftext|>"


@pytest.mark.parametrize("path", [SFT_SCRIPT, TEXT_SCRIPT], ids=lambda path: path.name)
def test_scripts_pass_shellcheck_and_explain_their_usage(path):
    subprocess.run([Path(sys.executable).with_name("shellcheck"), path], check=True)
    result = subprocess.run([path, "only"], capture_output=True, text=True)
    assert result.returncode == 2 and "usage:" in result.stderr
