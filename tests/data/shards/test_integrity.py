"""Shards are checked for content, files that change are noticed, and a wait for the cache ends."""

import json
import resource
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from megatron_ext import InputError, RunError
from megatron_ext.data.batch.datasets import Chain
from megatron_ext.data.shards import building, cache
from megatron_ext.data.shards.indexed import spot_check
from megatron_ext.data.shards.writing import ShardWriter
from megatron_ext.util import digests, progress
from megatron_ext.util.files import cache_folder
from tests.data.helpers import chat, write_rows


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("version", [1, 3])
def test_damage_between_the_blocks_that_version_1_sampled(shards_of, prepare, monkeypatch, version):
    monkeypatch.setattr(digests, "_WORTH_REMEMBERING", 0)
    prefix = shards_of([{"text": "zq " * 1000}] * 1100, task="pretrain")
    tokens, manifest = prefix.with_suffix(".bin"), prefix.with_suffix(".manifest.json")
    sampled = {suffix: spot_check(prefix.with_suffix(suffix)) for suffix in (".bin", ".idx")}
    if version == 1:
        fields = {
            key: value for key, value in json.loads(manifest.read_text()).items() if "checksum" not in key
        }
        manifest.write_text(json.dumps(fields | {"format_version": 1, "spot_checks": sampled}))
    prepare(prefix, "pretrain")
    flip(tokens, 65_536)
    assert spot_check(tokens) == sampled[".bin"]
    with pytest.raises(InputError, match=r"shards.bin is mismatched: it is damaged"):
        prepare(prefix, "pretrain")


def test_no_flipped_bit_in_the_cache_changes_the_data(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_WORTH_REMEMBERING", 0)
    path, draw = write_rows(tmp_path / "a.jsonl", [chat("q", "a"), chat("r", "b")]), np.random.default_rng(0)

    def content():
        data = prepare(path)
        return [sample.labels.tolist() for sample in data.train], data.train.fingerprint, data.tokenizer_use

    expected = content()
    for pattern in ["shards/*/data.bin", "shards/*/data.idx", *["shards/*/*.json"] * 6, "digests/*"]:
        for file in cache_folder().glob(pattern):
            flip(file, draw.integers(file.stat().st_size))
        assert content() == expected


def test_a_temporary_file_that_is_damaged_is_never_published(shards_of, monkeypatch):
    append = ShardWriter.append

    def damaging(writer, chunk):
        append(writer, chunk)
        flip(writer._temporary.with_suffix(".bin"), 0)

    monkeypatch.setattr(ShardWriter, "append", damaging)
    with pytest.raises(InputError, match="read back differently"):
        shards_of([chat("q", "a")])


def test_rows_added_while_tokenizing_do_not_poison_the_cache(prepare, tmp_path, monkeypatch):
    path, fill = write_rows(tmp_path / "a.jsonl", [chat("q", "a")]), building.fill

    def growing(*arguments):
        write_rows(path, [chat("q", "a")] * 3)
        return fill(*arguments)

    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match=r"a.jsonl changed while it was being read"),
    ):
        patch.setattr(building, "fill", growing)
        prepare(path)
    assert len(prepare(write_rows(path, [chat("q", "a")])).train) == 1


@pytest.mark.parametrize("advances", [False, True])
def test_a_wait_for_another_builder_lasts_only_while_it_advances(tmp_path, capsys, monkeypatch, advances):
    monkeypatch.setattr(cache, "_BEAT_SECONDS", 0.05)
    shown, holder = tmp_path / "builder", FileLock(tmp_path / "lock", thread_local=False)
    holder.acquire()

    def build():
        for count in range(40):
            shown.write_text(f"process 7 on there\n{count * advances}")
            time.sleep(0.04)
        holder.release()

    (thread := threading.Thread(target=build)).start()
    before = progress.ticks()
    if advances:
        cache._wait_for(FileLock(tmp_path / "lock"), shown, Path("a.jsonl"), 0.7)
    else:
        with pytest.raises(RunError, match=r"process 7 on there .* has not advanced within --timeout 0.7 s"):
            cache._wait_for(FileLock(tmp_path / "lock"), shown, Path("a.jsonl"), 0.7)
        assert progress.ticks() <= before + 1
    thread.join()
    assert "Waiting for process 7 on there, which is tokenizing a.jsonl" in capsys.readouterr().err


def test_more_prefixes_than_the_soft_limit_of_open_files(shards_of, prepare, tmp_path):
    prefix, folder = shards_of([chat("q", "a")]), tmp_path / "many"
    folder.mkdir()
    for number in range(300):
        for path in tmp_path.glob(f"{prefix.name}.*"):
            shutil.copy(path, folder / path.name.replace(prefix.name, str(number)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        data = prepare(folder).train
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert isinstance(data, Chain) and data.lengths(np.array([299, 0, 7])).tolist() == [len(data[0].ids)] * 3


def test_held_out_rows_are_counted_apart(prepare, tmp_path):
    kept = write_rows(tmp_path / "a.jsonl", [chat("q", "a"), chat("q")])
    held = write_rows(tmp_path / "b.jsonl", [chat("q", "a"), chat("q"), chat("r")])
    summary = prepare(kept, eval_data=held).summary
    assert (summary["dropped"], summary["held_out_dropped"]) == (1, 2)
