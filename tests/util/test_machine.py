import pytest

from megatron_ext.util.machine import memory_bytes

GROUPS = {
    "a Slurm job around its step": (
        "0::/job/step\n",
        {"job/memory.max": "5000000\n", "job/step/memory.max": "max\n", "other/memory.max": "1\n"},
    ),
    "a container that shows its own group as the root": (
        "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
        {"memory/memory.limit_in_bytes": "5000000\n"},
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_a_control_group_limits_the_memory(tmp_path, name):
    assert memory_bytes(tmp_path) > 10**8
    groups, limits = GROUPS[name]
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{path}": text for path, text in limits.items()}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert memory_bytes(tmp_path) == 5_000_000
