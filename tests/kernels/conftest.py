import pytest

from megatron_ext.kernels import _cpu, ops
from megatron_ext.kernels.cpu.backend import CpuBackend


@pytest.fixture(autouse=True)
def cpu_backend(monkeypatch):
    monkeypatch.setattr(ops, "backend", CpuBackend())


@pytest.fixture(params=_cpu.instruction_sets())
def instruction_set(request):
    before = _cpu.instruction_set()
    _cpu.use_instruction_set(request.param)
    yield
    _cpu.use_instruction_set(before)
