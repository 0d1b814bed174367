"""Rows are read once if their records can be kept, and give the same shards if they cannot."""

from pathlib import Path
from unittest.mock import Mock

from megatron_ext.data.shards import checked_rows
from tests.data.helpers import assistant, chat, user


def test_shards_do_not_depend_on_whether_the_records_were_kept(shards_of, monkeypatch, capsys):
    call = {"function": {"name": "pay", "arguments": {"sum": 2.5}}}
    rows = [chat(f"Question {number}", "Answer") | {"id": number} for number in range(600)]
    rows += [{"messages": [user("q"), assistant("", tool_calls=[call])]}, chat("q", ""), {"messages": 1}]
    reading = Mock(wraps=checked_rows.indexed_records)
    monkeypatch.setattr(checked_rows, "indexed_records", reading)

    def build():
        reading.reset_mock()
        prefix = shards_of(rows, skip_invalid=True, workers=1)
        stored = [
            Path(f"{prefix}{part}").read_bytes() for part in (".bin", ".idx", ".lines", ".manifest.json")
        ]
        return reading.call_count, stored

    once, kept = build()
    assert "skipped 1 malformed row" in capsys.readouterr().err
    monkeypatch.setattr(checked_rows, "MOST_KEPT", 1000)
    twice, again = build()
    assert (once, twice) == (2, 4) and kept == again
