"""Run the CUDA kernels on a real or pretend GPU, or compile them, in another process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from megatron_ext.kernels.cuda import tiles
from megatron_ext.kernels.cuda.decoding.paged_flash import PAGE_SIZE
from tests import pretend_gpu


def on_gpu(function, *arguments):
    """Return `function(device, *arguments)` from the GPU present, or from a pretend one with real tiles and pages."""
    if torch.cuda.is_available():
        return function(torch.device("cuda", 0), *arguments)
    return pretend_gpu.call(function, *arguments, tile_elements=tiles.ELEMENTS, page_size=PAGE_SIZE)


def run_module(name, *arguments, **environment):
    """Run a module of this folder as a program, and return what it prints."""
    command = [sys.executable, "-m", f"{__package__}.{name}", *map(str, arguments)]
    return subprocess.check_output(
        command, env=os.environ | environment, cwd=Path(__file__).parents[3], text=True
    )


def compiled(name, cache, *arguments):
    """Run a module of this folder with Triton's compiler in place of its interpreter, and return its lines."""
    return run_module(name, *arguments, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache)).splitlines()


def kernel_sources():
    """Return the source of each of our Triton kernels, by name."""
    files = (path.read_text() for path in Path(tiles.__file__).parent.rglob("*.py"))
    functions = (function for source in files for function in source.split("\ndef "))
    return {name[0]: function for function in functions if (name := re.match(r"\w+_kernel\b", function))}
