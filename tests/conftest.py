import gc
import json
import math
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from megatron_ext import InputError

# Tiny models gain nothing from threads, and idle ones spin on the cores that the ranks need.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# PEFT imports bitsandbytes, which on some CPUs asks the hub for a kernel. It does without if this one is absent.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"
if not torch.cuda.is_available():  # Triton reads this when it is first imported, as megatron-core does
    os.environ["TRITON_INTERPRET"] = "1"

pytest_plugins = ["tests.cpu_seconds"]

SHARED = Path(__file__).parents[2] / "shared"
PINNED = Path(__file__).with_name("pinned")  # what the first release wrote


ON_CPU = pytest.mark.backend("cpu")
ON_CUDA = pytest.mark.backend("torch")


def slow_unless(names, *quick, releases=(), cpu=()):
    """Return parameters, of which `make test` runs only the quick ones.

    Those in `releases` get that mark. Those in `cpu` run on the CPU's kernels.
    """
    assert {*quick, *releases, *cpu} <= set(names)
    marked = [
        (pytest.mark.slow, set(names) - set(quick)),
        (pytest.mark.releases, releases),
        (ON_CPU, cpu),
    ]
    return [pytest.param(name, marks=[mark for mark, own in marked if name in own]) for name in names]


def read_metrics(output):
    return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_EXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def seeded_torch():
    """So that no test's draws depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def smollm2_name():
    """Transformers fills the cache file by file, which works on mirrors that cannot list a revision."""
    import transformers
    from huggingface_hub import try_to_load_from_cache

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    if os.environ.get("HF_HUB_OFFLINE") == "1" and not try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"{name} is not in the cache, and HF_HUB_OFFLINE is set")
    transformers.AutoTokenizer.from_pretrained(name)
    transformers.AutoModelForCausalLM.from_pretrained(name)
    return name


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family)` is a folder with a random five-layer model and its tokenizer."""
    from tests import tiny

    return cache(lambda family="qwen2": tiny.write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """`tiny_data(task)` is a JSONL file."""
    from tests import tiny

    def write(task, count=19, seed=0):
        return tiny.write_data(tmp_path_factory.mktemp(task) / "data.jsonl", task, count, seed)

    return cache(write)


@pytest.fixture(scope="session")
def fork_server():
    """One server starts the ranks of every test, so it imports what any of them needs."""
    from megatron_ext.parallel.launch import ranks as launch

    launch._preload("tests.preloaded")


@pytest.fixture
def cached_oracle(monkeypatch):
    from tests import oracle_cache

    oracle_cache.install(monkeypatch)


@pytest.fixture
def backend_options(request, monkeypatch):
    """Return the options of the backend that the test's `backend` mark names, and start pretend GPUs for it.

    Triton's interpreter takes most of a pretend rank's time, so most layouts use only torch's kernels. Real
    GPUs always get the kernels that users get.
    """
    mark = request.node.get_closest_marker("backend")
    if mark is None or mark.args == ("cpu",) or torch.cuda.is_available() or not find_spec("triton"):
        return {}
    from tests import pretend_gpu

    pretend_gpu.use(monkeypatch)
    return {"torch": {"kernels": "torch"}, "triton": {}}[mark.args[0]]


@pytest.fixture
def job(tiny_model, tiny_data, fork_server, cached_oracle, backend_options):
    """`job(task, family, **options)` is the keywords of `train` or `verify` for a tiny job."""

    def options(task="sft", family="qwen2", **overrides):
        base = {
            "task": task,
            "model": tiny_model(family),
            "data": tiny_data(task),
            "dtype": "fp32",
            "timeout": 120,
            "threads": 1,
            **backend_options,
        }
        tp, cp, ep, pp = (overrides.get(name, 1) for name in ("tp", "cp", "ep", "pp"))
        ranks = math.lcm(tp * cp, ep) * pp
        return base | {"global_batch_size": 8, "lr": 1e-3, "weight_decay": 0.1, "nproc": ranks} | overrides

    return options


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """`undisturbed(**options)` is the folder of a run that all tests share. Call it before planting a fault."""
    from megatron_ext import train

    return cache(lambda **options: train(**options, output=tmp_path_factory.mktemp("undisturbed")))


def pytest_collection_finish():
    """What has been imported by now stays for good, so no garbage collection need look at it again."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a machine with GPUs, a layout that needs more of them is skipped."""
    try:
        return (yield)
    except InputError as error:
        if "need a GPU each" in str(error):
            pytest.skip(str(error))
        raise
