"""How a rank sets up torch's CUDA allocator."""

import pytest

from megatron_ext.parallel import hardware


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [("6.8.0-51-generic", "expandable_segments:True"), ("6.6.87.2-microsoft-standard-WSL2", None)],
)
def test_segments_expand_except_on_wsl(monkeypatch, kernel, expected):
    monkeypatch.setattr("platform.release", lambda: kernel)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    assert hardware.cuda_environment(1).get("PYTORCH_ALLOC_CONF") == expected
