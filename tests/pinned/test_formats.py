"""Today's code against what 7941038 and later versions stored: see `record_formats.py` and `record_later.py`."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from megatron_ext import InputError, convert, evaluate, report, train
from megatron_ext.scores.reference import read_table
from tests.conftest import PINNED, read_metrics, slow_unless
from tests.pinned import record, record_formats, record_later
from tests.pinned.comparing import SAME_FOR_STEPS, assert_as_released, assert_resumed_as_unbroken

FORMATS = PINNED / "formats"
EXPECTED = json.loads((FORMATS / "expected.json").read_text())

pytestmark = pytest.mark.usefixtures("fork_server")


@pytest.mark.parametrize("name", record_formats.SHARDS)
def test_shards_hold_the_same_samples(name):
    assert record_formats.samples_digest(FORMATS / "shards" / name) == EXPECTED["shards"][name]


@pytest.mark.parametrize("name", slow_unless(record_formats.JOBS, "trees"))
def test_a_half_finished_run_resumes_with_its_stored_scores(name, tmp_path):
    output = shutil.copytree(FORMATS / name, tmp_path / "run")
    teacher_scores = shutil.copytree(FORMATS / "teacher_scores", tmp_path / "cache" / "teacher")
    stored = set(teacher_scores.glob("*/*"))
    assert "3 of 6" in report(output).read_text()
    train(**record_formats.keywords(name, FORMATS), output=output, resume=True)
    assert read_metrics(output)[: record.STOPPED_AFTER] == read_metrics(FORMATS / name)
    assert_as_released(name, output, EXPECTED[name])
    assert set(teacher_scores.glob("*/*")) == stored
    if name in SAME_FOR_STEPS:
        assert_resumed_as_unbroken(output, record_formats.keywords(name, FORMATS))


@pytest.mark.parametrize(("commit", "version"), [("fe864c5", 5), ("bba2e0f", 6)])
def test_a_run_of_a_later_version_resumes(commit, version, tmp_path):
    stored = PINNED / "later" / commit
    assert json.loads(next(stored.glob("checkpoints/*/training.json")).read_text())["format"] == version
    output = shutil.copytree(stored, tmp_path / "run")
    train(**record_formats.keywords(record_later.JOB, FORMATS), output=output, resume=True)
    assert read_metrics(output)[: record.STOPPED_AFTER] == read_metrics(stored)
    assert_as_released(record_later.JOB, output, EXPECTED[record_later.JOB])


def test_the_stored_reference_scores_of_kto_open():
    counts = [read_table(path, np.zeros((100, 1))) for path in FORMATS.glob("kto/reference/*")]
    assert len(counts) == 2 and min(counts) == 10  # its rows, and their mismatched rows of two epochs


@pytest.mark.parametrize("name", record_formats.WITH_ADAPTER)
def test_an_adapter_merges_to_the_model_that_its_run_exported(name, tmp_path):
    base = record_formats.keywords(name, FORMATS)["model"]
    convert(FORMATS / f"{name}_adapter", tmp_path / "merged", to="hf", base_model=base)
    assert_allclose(record_formats.logits(tmp_path / "merged"), EXPECTED[name]["logits"], atol=1e-5)


def test_a_run_that_rounded_an_adapter_gives_the_same_model_by_every_route(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMATS / "model", "model")
    first = record_formats.portable_adapter(FORMATS)
    adapter = convert(FORMATS / "over_adapter", "adapter", to="adapter").folder
    for number, source in enumerate((FORMATS / "over_adapter", adapter)):
        merged = convert(source, f"merged{number}", to="hf").folder
        assert_allclose(record_formats.logits(merged), EXPECTED["over_adapter"]["logits"], atol=1e-5)

    options = {"task": "sft", "data": FORMATS / "sft.jsonl", "dtype": "fp32", "nproc": 1}
    expected = pytest.approx(evaluate(**options, model=merged)["loss"], rel=1e-6)
    assert evaluate(**options, model=adapter, quantize="nf4")["loss"] == expected
    with pytest.raises(InputError, match="was trained while the adapter in its base model was rounded"):
        evaluate(**options, model=first, adapter=adapter)
    options |= record.COMMON | {"model": first, "quantize": "nf4", "lora_rank": 2}
    with pytest.raises(InputError, match="The run rounded the adapter in --model"):
        train(**options, resume_from=FORMATS / "over_adapter", output="run")
