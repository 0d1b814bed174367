"""Plant faults and counters in ranks on the pretend GPU. `ranks.plant` takes these functions' names."""

import json
import os
import sys
import time
from pathlib import Path
from types import ModuleType

import torch

from megatron_ext.engine import building, engine
from megatron_ext.kernels.cpu.backend import CpuBackend
from megatron_ext.kernels.cuda import selection, swiglu
from megatron_ext.parallel import mcore, status
from megatron_ext.training import runner, trainer
from megatron_ext.verification import probe
from tests.pretend_gpu import driver, marks, stand_ins
from tests.ranks import fault, wrap


def skip_kernel_check(number):
    runner.check_kernels = lambda *_, **__: None


def count(number, folder):
    """Write the waits of step 2, from its start to the start of step 3, and its forward and backward launches."""
    skip_kernel_check(number)
    seen = {}

    def run(real, *arguments):
        marks.launches.clear()
        result = real(*arguments)
        seen["launches"] = dict(marks.launches)
        return result

    def differentiate(real, self, step, batch):
        if step == 3:
            Path(folder, f"{number}.json").write_text(json.dumps(seen | {"waits": marks.waits}))
        marks.waits.clear()
        seen["microbatches"] = len(batch.microbatches)
        return real(self, step, batch)

    wrap(engine.Engine, "_run", run)
    wrap(trainer.Trainer, "differentiate", differentiate)


def compiled_forms(number, folder):
    """Write the forms of Triton kernels that the start-up check launched, and those that only the run launched."""
    checked = set()

    def check(real, *arguments):
        marks.compiled.clear()
        real(*arguments)
        checked.update(marks.compiled)

    def export(real, *arguments):
        forms = {"checked": list(checked), "unchecked": list(marks.compiled - checked)}
        Path(folder, f"{number}.json").write_text(json.dumps(forms, default=str))
        real(*arguments)

    wrap(runner, "check_kernels", check)
    wrap(runner, "export", export)


def wrong_kernel(number, rank=0):
    """Make SwiGLU's backward lose its last row, as a kernel with a wrong mask would."""

    def launch(real, kernel, *tensors):
        real(kernel, *tensors)
        if kernel is swiglu.swiglu_backward_kernel:
            tensors[-1][-1] = 0

    if number == rank:
        wrap(swiglu, "_launch", launch)


def wrong_kernel_among_few(number, rank):
    """Make `check` try only the two operations that use a wrong SwiGLU kernel, and one that does not."""
    probe.CASES = ["SwiGLU", "GeGLU", "residual and norm"]
    wrong_kernel(number, rank)


def wrong_norm_and_failing_steps(number):
    wrap(CpuBackend, "rms_norm", lambda real, *arguments: real(*arguments) * 1.001)
    probe._TIMED_SIZES["Qwen2.5-0.5B"] = probe.Sizes()
    fault(number, 0, "exception", "forward")


def top_left_flash(number):
    """Make flash attention put a segment's first query at its first key, against our assumption."""
    wrap(stand_ins, "_flash_settings", lambda real, *a, **k: real(*a, **k)._replace(bottom_right=False))


def _log_warnings(number, log):
    if number == 0:
        selection.progress.warn = lambda text: Path(log).open("a").write(text + "\n")  # noqa: SIM115


def no_compiler(number, rank, log):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    _log_warnings(number, log)
    if number == rank:
        swiglu._launch = fail
    wrap(trainer.Trainer, "update", lambda real, *arguments: (_no_triton_ran(), real(*arguments)))


def _no_triton_ran():
    assert sum(n for name, n in marks.launches.items() if name.startswith("triton")) <= 1  # the trial


def flash_3(number, broken, log):
    """Stand in for the FlashAttention 3 package, and for torch's activation of that package."""
    _log_warnings(number, log)
    module = sys.modules["flash_attn_interface"] = ModuleType("flash_attn_interface")
    module.__spec__ = sys.modules["json"].__spec__

    def register():
        if broken:
            raise ImportError("undefined symbol")

    torch.nn.attention.register_flash_attention_impl("FA3", register_fn=register)


def stuck_gpu(number, rank, phase, hanging=None):
    """Stop the GPU of `rank` in `phase` of step 2. Its host runs on until it next waits."""
    skip_kernel_check(number)

    def enter(real, entered, *rest):
        real(entered, *rest)
        if entered == phase and status.current.step == 2 and not driver.Event.stuck:
            driver.Event.stuck = True
            marks.before_wait.append(lambda: time.sleep(600))

    if number == rank:
        wrap(status, "enter", enter)
    if hanging is not None:  # NCCL would let the other host go on past the collectives
        fault(number, hanging, "hang", "gradient reduction", 2)
        wrap(engine.dist, "all_reduce", lambda real, *a, **k: None if driver.Event.stuck else real(*a, **k))


def watch_settings(number, folder):
    skip_kernel_check(number)

    def update(real, self, *arguments):
        matmul = torch.backends.cuda.matmul
        settings = {
            "environment": dict(os.environ),
            "loose": [
                matmul.allow_tf32,
                torch.backends.cudnn.allow_tf32,
                matmul.allow_bf16_reduced_precision_reduction,
                matmul.allow_fp16_reduced_precision_reduction,
            ],
            "gloo group": mcore.parallel_state._DATA_PARALLEL_GROUP_GLOO is not None,
            "tokens": self.engine.batcher.default_tokens,
        }
        Path(folder, f"{number}.json").write_text(json.dumps(settings))
        real(self, *arguments)

    torch.backends.cuda.matmul.allow_tf32 = True  # as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 does
    wrap(trainer.Trainer, "update", update)


def without_transformer_engine(number):
    skip_kernel_check(number)
    wrap(building, "PrecisionSettings", lambda real, dtype, *_: real(dtype))
