from pathlib import Path

import pytest

from tests.options.runs import FILES


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_PROJECT", raising=False)
    for name, text in FILES.items():
        Path(name).write_text(text)
