"""Test that `check` repeats our matmul kernels, and compares their bits."""

from itertools import count
from pathlib import Path

import pytest
import torch

import megatron_ext
from megatron_ext.verification import probe
from tests import ranks
from tests.cuda.kernels.helpers import kernel_sources


def race_in_a_matmul(number, folder):
    """Flip one bit in every ninth launch of one matmul kernel, and leave a file for each kernel that is launched."""
    from megatron_ext.kernels.cuda import dropout
    from tests.pretend_gpu import marks

    launches = count()

    def matmul(real, *arguments):
        result = real(*arguments)
        if next(launches) % 9 == 8:
            result.view(torch.int32).view(-1)[0] ^= 1
        return result

    def launch(real, name, *rest):
        Path(folder, name.removeprefix("triton ")).touch()
        real(name, *rest)

    probe.CASES = {}  # so only the repeats run
    ranks.wrap(dropout, "factor_gradients", matmul)
    ranks.wrap(marks, "launch", launch)


@pytest.mark.slow
def test_every_matmul_kernel_is_repeated_and_a_race_of_one_bit_fails(pretend, monkeypatch, tmp_path):
    pretend(count=1, capability=(8, 0))
    ranks.plant(monkeypatch, f"{__name__}:race_in_a_matmul", folder=str(tmp_path))
    monkeypatch.setattr("megatron_ext.commands.check._runs", lambda *_: {})
    monkeypatch.setattr("megatron_ext.commands.check._graphs", lambda *_: [])
    checkup = megatron_ext.check()
    assert {finding.name for finding in checkup.failures} == {"LoRA dropout"}
    assert "gave other bits for the same inputs in 1 of 2 trials" in str(checkup)
    assert sum(row["passed"] for row in checkup.as_json()["repeats"]) >= 4
    matmul_kernels = {name for name, source in kernel_sources().items() if "tl.dot(" in source}
    assert {"dropped_matmul_kernel", "grouped_matmul_kernel"} <= matmul_kernels
    assert matmul_kernels <= {path.name for path in tmp_path.iterdir()}
